// Unsent text and its files. A draft's `slot` is the id of its conversation, which for a new chat is empty, or
// ID/PLACE for an edit. Each tab has drafts of its own, and takes over those that a closed tab has left.

import { changed } from "./changes.js";
import { openTable, settled } from "./database.js";
import { reportFault } from "./notices.js";
import { fullName, namesFrom, recall, remember } from "./remembered.js";
import { rollCall, thisTab } from "./tabs.js";

const ANSWER_MS = 500;

export const NO_DRAFT = { text: "", files: [] };

const drafts = new Map(); // this tab's, by slot
const transact = openTable("pyllama drafts", "files"); // localStorage has no room for them

const nameOf = (slot) => `unsent ${thisTab} ${slot}`;
const isBlank = (draft) => !draft?.text && !draft?.files.length;

/** Each with its `name`, `tab` and `slot`. Those named "draft" are from before tabs had their own. */
function stored() {
  return [...namesFrom("unsent "), ...namesFrom("draft ")].map((name) => {
    const [, tab, slot] = /^(?:unsent (\w+)|draft) (.*)/.exec(name) ?? [];
    return { name, tab, slot };
  });
}

const storedIn = (id) => stored().filter(({ slot }) => slot?.split("/")[0] === id);

export const draftOf = (slot) => drafts.get(slot);

export async function keepDraft(slot, draft) {
  const before = drafts.get(slot) ?? NO_DRAFT;
  if (draft) drafts.set(slot, draft);
  else drafts.delete(slot);
  await write(nameOf(slot), draft ?? NO_DRAFT, before);
}

/** Adds to what the slot has. */
export function extendDraft(slot, { text = "", files = [] }) {
  const draft = drafts.get(slot) ?? NO_DRAFT;
  const joined = { text: [draft.text, text].filter(Boolean).join("\n\n"), files: [...draft.files, ...files] };
  const kept = keepDraft(slot, joined);
  changed();
  return kept;
}

async function write(name, { text, files }, before) {
  remember(name, isBlank({ text, files }) ? null : { text, hasFiles: files.length > 0 });
  if (files === before?.files || (before && !files.length && !before.files.length)) return;
  const store = (table) => settled(files.length ? table.put(files, fullName(name)) : table.delete(fullName(name)));
  await transact("readwrite", store).catch(reportFault);
}

async function takeOver({ name, slot }) {
  const value = recall(name);
  if (!value || !isBlank(drafts.get(slot))) return;
  const read = (table) => settled(table.get(fullName(name)));
  const files = (value.hasFiles && (await transact("readonly", read).catch(reportFault))) || [];
  if (!isBlank(drafts.get(slot))) return;
  const kept = extendDraft(slot, { text: value.text ?? value, files });
  if (files.length) await kept;
  if (recall(nameOf(slot))) await write(name, NO_DRAFT, { files });
}

/** Those that this tab had before it was reloaded. */
export async function loadDrafts() {
  const earlier = recall("tab", null, { inTab: true });
  for (const entry of stored()) if (!entry.tab || entry.tab === earlier) await takeOver(entry);
  remember("tab", thisTab, { inTab: true });
}

/** Those that closed tabs have left in this conversation. */
export async function adoptDrafts(id) {
  const others = storedIn(id).filter(({ tab, slot }) => tab !== thisTab && isBlank(drafts.get(slot)));
  if (!others.length) return;
  const present = await rollCall(ANSWER_MS);
  for (const entry of others) if (!present.has(entry.tab)) await takeOver(entry);
}

export function forgetDrafts(id) {
  for (const { name, slot } of storedIn(id)) {
    drafts.delete(slot);
    write(name, NO_DRAFT);
  }
}

// A duplicate of this tab, or one that took it for closed, has taken a draft. Then both have it.
addEventListener("storage", ({ key, newValue }) => {
  for (const [slot, draft] of drafts) if (key === fullName(nameOf(slot)) && !newValue) write(nameOf(slot), draft);
});
