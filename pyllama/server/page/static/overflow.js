// Finds what makes a prompt too long, and how much of a conversation has to be left out.

import { post } from "./api.js";
import { server } from "./connection.js";
import { branch, isEmpty } from "./conversation.js";
import { count, counted } from "./format.js";
import { requestFor } from "./prompt.js";
import { chatRequest } from "./settings.js";

// Leaving out turns makes the server read all the rest anew, so enough goes that it is not soon needed again.
const SHARE_KEPT = 0.5;

/** Too long for the context, for a request, or for the tokenizer. */
export const isTooLong = ({ details, message }) =>
  details?.type === "exceed_context_size_error" ||
  details?.code === 413 ||
  /must have at most \d+ tokens|without a word's end/.test(message);

/**
 * The server stops counting a prompt's tokens once it is too long, so the size in its refusal may be far too small.
 * This asks for the whole count, and gives Infinity if even that is refused.
 */
async function tokensOf(request, signal) {
  try {
    return (await post("v1/chat/completions/input_tokens", request, signal)).input_tokens;
  } catch (error) {
    if (isTooLong(error)) return Infinity;
    throw error;
  }
}

/** The `error` and the `overflow` of a reply whose prompt was too long. The latter names the `part` that is. */
export async function diagnose(conversation, reply, signal) {
  const { context } = server;
  const alone = requestFor(conversation, reply, branch(conversation, reply.parent).length - 1);
  const suspects = [
    ["system", "The system prompt is", chatRequest([{ role: "user", content: "." }])],
    isEmpty(reply) ? ["message", "This message is", alone] : ["reply", "This reply and its question are", alone],
    ["conversation", "The conversation is", requestFor(conversation, reply)],
  ];
  for (const [part, subject, request] of suspects) {
    const tokens = await tokensOf(request, signal);
    if (tokens < context && part !== "conversation") continue;
    const characters = request.messages.reduce((sum, { content }) => sum + content.length, 0);
    const size = Number.isFinite(tokens)
      ? `${counted(tokens, "token")}, and the context holds ${count(context)}`
      : `${counted(characters, "character")}, which the server refuses to read`;
    return { error: `${subject} too long: ${size}.`, overflow: { part, context } };
  }
}

/** The place of the last message to leave out. Whole turns go, the oldest first, and never the last question. */
export async function findCut(conversation, reply, signal) {
  const before = branch(conversation, reply.parent);
  let [fewest, most] = [1, (before.length - 1) / 2];
  while (fewest < most) {
    const turns = Math.floor((fewest + most) / 2);
    const tokens = await tokensOf(requestFor(conversation, reply, 2 * turns), signal);
    if (tokens <= SHARE_KEPT * server.context) most = turns;
    else fewest = turns + 1;
  }
  return before[2 * most - 1].place;
}
