// A conversation is a tree of messages: editing or regenerating adds a version beside the old one and loses nothing.
// It is plain data, so that it can be stored as it is. A message's `parent` and the `leaf` are places in `messages`.

const ROOT = -1;
const TITLE_LENGTH = 80;

export function newConversation() {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { id, updated: 0, messages: [], leaf: ROOT };
}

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

export function title(conversation) {
  return branch(conversation)[0].content.trim().slice(0, TITLE_LENGTH);
}

/** What the model is sent for `reply`. Many templates insist on alternating turns, so unanswered ones are joined. */
export function history(conversation, reply) {
  const turns = [];
  for (const { role, content, reasoning } of branch(conversation, reply.parent)) {
    if (!content) continue;
    if (turns.at(-1)?.role === role) turns.at(-1).content += `\n\n${content}`;
    else turns.push({ role, content, reasoning_content: reasoning || undefined });
  }
  return turns;
}
