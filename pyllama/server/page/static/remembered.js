// Small values that outlast a reload. Servers behind one proxy share an origin, so the path is part of each name.

import { reportFault } from "./store.js";

const fullName = (name) => `pyllama ${location.pathname} ${name}`;

export function recall(name, fallback) {
  try {
    return JSON.parse(localStorage.getItem(fullName(name))) ?? fallback;
  } catch {
    return fallback;
  }
}

/** An empty value is forgotten. */
export function remember(name, value) {
  try {
    if (value) localStorage.setItem(fullName(name), JSON.stringify(value));
    else localStorage.removeItem(fullName(name));
  } catch (error) {
    reportFault(error);
  }
}
