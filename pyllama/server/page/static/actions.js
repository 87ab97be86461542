// What the user can do with a conversation, which is named by its id.

import { changed } from "./changes.js";
import { add, branch, carryOver, choose, isEmpty, newConversation } from "./conversation.js";
import { byId } from "./dom.js";
import { extendDraft } from "./drafts.js";
import { write } from "./replies.js";
import { runsIn } from "./runs.js";
import { conversations, create, update } from "./store.js";

const starting = new Set(); // ids of conversations whose next reply is being stored

/** A conversation has one reply written at a time. */
export const isBusy = (id) => starting.has(id) || runsIn(id).length > 0;

/** `prepare` gives the reply to write, once that is stored. */
async function answer(id, prepare, options) {
  if (isBusy(id)) return;
  starting.add(id);
  byId("announcer").textContent = "";
  changed();
  const reply = await prepare().finally(() => starting.delete(id));
  if (!reply) return changed();
  const { error } = await write(id, reply, options);
  byId("announcer").textContent = error ?? "The reply has ended.";
}

const addReply = (conversation, parent) =>
  Object.assign(add(conversation, "assistant", "", parent), { finish: "stopped" });

function addQuestion(conversation, { text, files }, parent) {
  Object.assign(add(conversation, "user", text, parent), files.length && { files });
  return addReply(conversation);
}

/** Sends a draft, after `parent` or at the end. Gives the id, which is a new one if there is no such conversation. */
export function ask(id, draft, parent) {
  if (conversations.has(id)) {
    answer(id, () => update(id, (conversation) => addQuestion(conversation, draft, parent)));
    return id;
  }
  const conversation = newConversation();
  const reply = addQuestion(conversation, draft);
  answer(conversation.id, () => create(conversation).then(() => reply));
  return conversation.id;
}

/** Writes more of the same reply. */
export function resume(id, reply, options) {
  answer(id, async () => reply, options);
}

/** A reply that never began is not worth keeping as a version. */
export function regenerate(id, reply) {
  if (isEmpty(reply)) return resume(id, reply);
  answer(id, () => update(id, (conversation) => addReply(conversation, reply.parent)));
}

/** As `regenerate`, but the messages after a reply that failed stay in view. */
export function retry(id, reply) {
  if (isEmpty(reply)) return resume(id, reply);
  const addVersion = (conversation) => {
    const later = branch(conversation).filter(({ place }) => place > reply.place);
    const version = addReply(conversation, reply.parent);
    carryOver(conversation, later, version);
    return version;
  };
  answer(id, () => update(id, addVersion));
}

export const showVersion = (id, message) => update(id, (conversation) => choose(conversation, message));

export const includeAll = (id) => update(id, (conversation) => delete conversation.cutAfter);

/** A question that got no answer is taken along, unsent. */
export function startAnew(id, reply) {
  const { content, files } = conversations.get(id).messages[reply.parent];
  if (isEmpty(reply)) extendDraft("", { text: content, files });
  location.hash = "";
}
