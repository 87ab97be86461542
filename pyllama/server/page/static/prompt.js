// What the model is sent of a conversation.

import { branch, isEmpty } from "./conversation.js";
import { chatRequest } from "./settings.js";

/** A question as one text. Its files come first, so that the server's cache still has them after an edit. */
export function fullText({ content, files = [] }) {
  const parts = files.map(({ name, text, pasted }) => {
    if (pasted) return text;
    const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...parts, content].filter(Boolean).join("\n\n");
}

/** How many of these messages are left out at the start. The cut holds only for branches that go on after it. */
export function skippedOf({ cutAfter }, messages) {
  return messages.slice(0, -1).findIndex(({ place }) => place === cutAfter) + 1;
}

/** Whether this reply's question was refused as too long. Older replies have only the server's words for it. */
export const wasRefused = (reply) =>
  Boolean(reply && isEmpty(reply) && (reply.overflow || reply.error?.includes("context_length_exceeded")));

/**
 * The request for `reply`, which goes on with what it has. A refused question stays out, or it would make every later
 * one fail. Many templates insist on alternating turns, so unanswered ones are joined.
 */
export function requestFor(conversation, reply, skipped) {
  const before = branch(conversation, reply.parent);
  const messages = before.slice(skipped ?? skippedOf(conversation, before));
  const turns = [];
  for (const [i, message] of messages.entries()) {
    const content = fullText(message);
    if (!content || wasRefused(messages[i + 1])) continue;
    if (turns.at(-1)?.role === message.role) turns.at(-1).content += `\n\n${content}`;
    else turns.push(turn(message, content));
  }
  if (isEmpty(reply)) return chatRequest(turns);
  return { ...chatRequest([...turns, turn(reply, reply.content)]), continue_final_message: true };
}

const turn = ({ role, reasoning }, content) => ({ role, content, reasoning_content: reasoning || undefined });
