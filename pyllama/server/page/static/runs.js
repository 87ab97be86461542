// The replies that are being written, by this tab or by another. A run has the conversation's `id`, the `reply` so
// far, the prompt's `progress` and the `tab` that writes it. Only that tab alters it, and the others are sent copies.

import { changed, on } from "./changes.js";
import { namesFrom, recall, remember } from "./remembered.js";
import { conversations, update } from "./store.js";
import { hear, rollCall, tell, thisTab } from "./tabs.js";

const ANSWER_MS = 5000; // a tab that is silent for longer has crashed

const runs = new Map(); // by key
const aborts = new Map(); // of this tab's runs, by key
let watching = false;

const keyOf = ({ id, reply }) => `${id} ${reply.place}`;
const ownRuns = () => Array.from(aborts.keys(), (key) => runs.get(key));

export const runsIn = (id) => [...runs.values()].filter((run) => run.id === id);

/** The conversation, with its running replies as far as they have come. */
export function upToDate(id) {
  const conversation = conversations.get(id);
  if (!conversation) return;
  const messages = [...conversation.messages];
  for (const { reply } of runsIn(id)) if (reply.place < messages.length) messages[reply.place] = reply;
  return { ...conversation, messages };
}

/** Gives the run, and the signal that stops it. */
export function begin(id, reply) {
  const [run, abort] = [{ id, reply, progress: null, tab: thisTab }, new AbortController()];
  runs.set(keyOf(run), run);
  aborts.set(keyOf(run), abort);
  share(run);
  changed();
  return [run, abort.signal];
}

/** Call it after each change of the run. The `revision` tells which of two copies of a reply is the later one. */
export function share(run) {
  run.reply.revision = (run.reply.revision ?? 0) + 1;
  tell("run", run);
  changed("growth");
}

export function save({ id, reply }) {
  return update(id, ({ messages }) => {
    if (reply.revision > (messages[reply.place]?.revision ?? 0)) messages[reply.place] = { ...reply };
  });
}

export async function end(run) {
  share(run);
  aborts.delete(keyOf(run));
  tell("ended", run);
  await retire(run);
}

async function retire(run) {
  await save(run);
  if (runs.get(keyOf(run))?.reply.revision <= run.reply.revision) runs.delete(keyOf(run));
  changed();
}

export function stop(id) {
  abortOwn(id);
  tell("stop", id);
}

function abortOwn(id) {
  for (const run of runsIn(id)) aborts.get(keyOf(run))?.abort();
}

/** Stores what tabs had of their replies when they were closed. */
export async function rescueReplies() {
  for (const name of namesFrom("reply ")) {
    const run = recall(name);
    if (run) await save(run);
    remember(name, null);
  }
}

async function watchOtherTabs() {
  const others = () => [...runs.values()].filter((run) => run.tab !== thisTab);
  watching = true;
  for (let asked; (asked = others()).length;) {
    const present = await rollCall(ANSWER_MS);
    for (const run of others()) if (asked.includes(run) && !present.has(run.tab)) await retire(run);
  }
  watching = false;
}

hear("run", (run) => {
  if (aborts.has(keyOf(run))) return;
  const known = runs.has(keyOf(run));
  runs.set(keyOf(run), run);
  changed(known ? "growth" : "change");
  if (!watching) watchOtherTabs();
});
hear("ended", retire);
hear("stop", abortOwn);
hear("opened", () => ownRuns().forEach(share));
tell("opened");

on("change", () => {
  for (const { id } of ownRuns()) if (!conversations.has(id)) abortOwn(id);
});

// A page that is going cannot wait for IndexedDB, but localStorage takes a value at once.
// That includes a run that has just ended, as in Firefox they all do when the page starts to leave.
addEventListener("pagehide", () => {
  for (const run of runs.values()) {
    if (run.tab !== thisTab) continue;
    remember(`reply ${keyOf(run)}`, run);
    tell("ended", run);
    abortOwn(run.id);
  }
});
