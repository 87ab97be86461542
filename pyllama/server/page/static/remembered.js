// Small values that outlast a reload. Servers behind one proxy share an origin, so the path is part of each name.

import { reportFault } from "./notices.js";

export const fullName = (name) => `pyllama ${location.pathname} ${name}`;

const storage = (inTab) => (inTab ? sessionStorage : localStorage);

export function recall(name, fallback, { inTab } = {}) {
  try {
    return JSON.parse(storage(inTab).getItem(fullName(name))) ?? fallback;
  } catch {
    return fallback;
  }
}

/** An empty value is forgotten. One that is kept `inTab` is seen by no other tab, and goes with this one. */
export function remember(name, value, { inTab } = {}) {
  try {
    if (value) storage(inTab).setItem(fullName(name), JSON.stringify(value));
    else storage(inTab).removeItem(fullName(name));
  } catch (error) {
    reportFault(error);
  }
}

/** The names of all values that start so. */
export function namesFrom(start) {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(fullName(start)));
    return names.map((name) => name.slice(fullName("").length));
  } catch {
    return [];
  }
}
