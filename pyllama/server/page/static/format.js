// Numbers and dates as people read them.

const DATES = new Intl.DateTimeFormat("en", { dateStyle: "medium" });

export const count = (value) => Math.round(value).toLocaleString("en");

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const rate = (value) => `${value < 100 ? value.toFixed(1) : count(value)} tokens/s`;

export const percent = (fraction) => `${Math.floor(100 * fraction)}%`;

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log2(value) / 10)));
  const scaled = value / 1024 ** power;
  return `${scaled.toFixed(power && scaled < 100 ? 1 : 0)} ${units[power]}`;
}

export function duration(seconds) {
  const whole = Math.max(1, Math.round(seconds));
  if (whole >= 3600) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  return whole < 60 ? `${whole} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

export function day(time) {
  const midnight = (date) => date.setHours(0, 0, 0, 0);
  const daysAgo = Math.round((midnight(new Date()) - midnight(new Date(time))) / 86400000);
  return ["Today", "Yesterday"][daysAgo] ?? DATES.format(time);
}
