// Messages between this browser's tabs. Web Locks would tell which are open, but plain HTTP does not have them.

import { newId } from "./conversation.js";
import { sleep } from "./timing.js";

/** New with each load of the page. */
export const thisTab = newId();

const channel = new BroadcastChannel("pyllama tabs");

export const tell = (kind, detail) => channel.postMessage({ kind, detail });

export function hear(kind, listener, signal) {
  channel.addEventListener("message", ({ data }) => data.kind === kind && listener(data.detail), { signal });
}

/** The other tabs that answer in time. A busy one may be missed, so nothing may be lost by taking it for closed. */
export async function rollCall(ms) {
  const [present, listening] = [new Set(), new AbortController()];
  hear("present", (tab) => present.add(tab), listening.signal);
  tell("roll call");
  await sleep(ms);
  listening.abort();
  return present;
}

hear("roll call", () => tell("present", thisTab));
