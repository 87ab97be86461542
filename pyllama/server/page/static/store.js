// Keeps conversations in IndexedDB, which has room for long ones, and keeps this browser's tabs in step.
// A change reads, alters and writes in one transaction, so no tab can undo what another has done.

import { changed } from "./changes.js";
import { openTable, settled } from "./database.js";
import { reportFault } from "./notices.js";
import { recall, remember } from "./remembered.js";

/** By id. They are replaced, never altered. */
export const conversations = new Map();

const transact = openTable("pyllama", "conversations", { keyPath: "id" });
const otherTabs = new BroadcastChannel("pyllama");
const unstored = new Set(); // ids of those that could not be stored, and of which this tab has the only good copy

export async function load() {
  const stored = await transact("readonly", (table) => settled(table.getAll())).catch(reportFault);
  for (const conversation of stored ?? []) conversations.set(conversation.id, withOwnLeaf(conversation));
}

export const create = (conversation) => replace(conversation.id, () => conversation);

export const remove = (id) => replace(id, () => undefined);

/** Gives what `alter(conversation)` gives, or nothing if the conversation has been deleted. */
export async function update(id, alter) {
  let result;
  await replace(id, (conversation) => {
    result = conversation && alter(conversation);
    return conversation;
  });
  return result;
}

async function replace(id, successor) {
  const fromMemory = () => structuredClone(conversations.get(id));
  let conversation;
  try {
    conversation = await transact("readwrite", async (table) => {
      const stored = await settled(table.get(id));
      const next = successor(unstored.has(id) ? fromMemory() : withOwnLeaf(stored));
      await settled(next ? table.put(next) : table.delete(id));
      return next;
    });
    unstored.delete(id);
  } catch (error) {
    reportFault(error);
    unstored.add(id);
    conversation = successor(fromMemory());
  }
  otherTabs.postMessage([id, conversation]);
  show(id, conversation);
}

const shownOf = (conversation) => conversation && { leaf: conversation.leaf, count: conversation.messages.length };

/** Each tab goes on showing the versions that were chosen in it, until a message is added. */
function withOwnLeaf(stored) {
  if (!stored) return;
  const own = shownOf(conversations.get(stored.id)) ?? recall(`shown ${stored.id}`, {}, { inTab: true });
  return own.count === stored.messages.length ? { ...stored, leaf: own.leaf } : stored;
}

function show(id, conversation) {
  if (conversation) conversations.set(id, conversation);
  else conversations.delete(id);
  remember(`shown ${id}`, shownOf(conversation), { inTab: true });
  changed();
}

// Messages from several tabs may come in any order, so the database is asked. The copy serves when there is none.
otherTabs.onmessage = async ({ data: [id, copy] }) => {
  const latest = unstored.has(id)
    ? copy
    : await transact("readonly", (table) => settled(table.get(id))).catch(() => copy);
  show(id, withOwnLeaf(latest));
};
