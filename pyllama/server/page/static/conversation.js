// A conversation is a tree of messages: editing or regenerating adds a version beside the old one and loses nothing.
// It is plain data, so that it can be stored as it is. A message's `parent` and the `leaf` are places in `messages`.
// It may have a `title`, and as `cutAfter` the place up to which the model is not sent it. A question may have `files`.

export const ROOT = -1;
export const TITLE_LENGTH = 80;

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const newConversation = () => ({ id: newId(), updated: 0, messages: [], leaf: ROOT });

export const isEmpty = (reply) => !reply.content && !reply.reasoning;

/** Adds a message, and makes its branch the one that is shown. */
export function add(conversation, role, content, parent = conversation.leaf) {
  const message = { place: conversation.messages.length, parent, role, content, reasoning: "" };
  conversation.messages.push(message);
  conversation.leaf = message.place;
  conversation.updated = Date.now();
  return message;
}

/** The messages from the first one to the one at `place`. */
export function branch({ messages, leaf }, place = leaf) {
  const found = [];
  for (; place !== ROOT; place = messages[place].parent) found.push(messages[place]);
  return found.reverse();
}

export function versions({ messages }, message) {
  return messages.filter(({ parent }) => parent === message.parent);
}

/** Shows this version, and the latest of what followed it. */
export function choose(conversation, message) {
  const below = new Set([message.place]);
  for (const { place, parent } of conversation.messages) if (below.has(parent)) below.add(place);
  conversation.leaf = [...below].at(-1);
}

/** Shows `reply`, a new version, with a copy of what was shown after the old one. */
export function carryOver(conversation, later, reply) {
  conversation.leaf = reply.place;
  for (const message of later) {
    const copy = add(conversation, message.role, "");
    Object.assign(copy, { ...message, place: copy.place, parent: copy.parent });
  }
}

export function title(conversation) {
  const [{ content, files }] = branch(conversation);
  return conversation.title || (content.trim() || (files?.[0]?.name ?? "")).slice(0, TITLE_LENGTH);
}

/** Whether each of the lower-case `words` is somewhere in it, in any version. */
export function contains(conversation, words) {
  const parts = conversation.messages.flatMap(({ content, files = [] }) => [content, ...files.flatMap(Object.values)]);
  const text = [conversation.title, ...parts].join("\n").toLowerCase();
  return words.every((word) => text.includes(word));
}
