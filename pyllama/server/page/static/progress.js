// How far the server has read a prompt, and how long the rest will take.

import { server } from "./connection.js";
import { count, counted, duration, rate } from "./format.js";
import { recall, remember } from "./remembered.js";

const ENOUGH_TOKENS = 16; // to tell a speed from

/** The server's `report`, with when it came and the speed since the one `before`: a prompt slows down as it grows. */
export function advance(before, report) {
  const read = (progress) => (progress ? progress.processed - progress.cache : 0);
  const [tokens, ms] = [read(report) - read(before), report.time_ms - (before?.time_ms ?? 0)];
  return { ...report, at: Date.now(), speed: tokens > 0 && ms > 0 ? (1000 * tokens) / ms : before?.speed };
}

/** The first report can take minutes, so until then the estimate goes by this model's last prompt. */
export function noteSpeed({ prompt_n, prompt_per_second }) {
  if (prompt_n >= ENOUGH_TOKENS) remember("speed", { model: server.name, speed: prompt_per_second });
}

export function describe({ total, cache, processed, time_ms, at, speed }) {
  const last = recall("speed", {});
  const expected = speed ?? (last.model === server.name ? last.speed : 0);
  const since = (Date.now() - at) / 1000;
  const left = expected ? (total - processed) / expected - since : 0;
  const parts = [
    `Reading the prompt: ${count(processed)} of ${counted(total, "token")}`,
    cache && `${count(cache)} cached`,
    speed && rate(speed),
    left > 0 ? `${speed ? "" : "about "}${duration(left)} left` : `${duration(time_ms / 1000 + since)} so far`,
  ];
  return parts.filter(Boolean).join(" · ");
}
