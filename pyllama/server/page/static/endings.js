// What to say under a reply that did not come to its end, and the ways on from there.

import { resume, retry, startAnew } from "./actions.js";
import { server } from "./connection.js";
import { isEmpty } from "./conversation.js";
import { counted } from "./format.js";
import { editQuestion } from "./question.js";
import { openSettings } from "./settings.js";
import { conversations } from "./store.js";

/** By the label of their button. Each takes the conversation's id and the reply. */
export const OFFERS = {
  Continue: resume,
  "Try again": retry,
  "Leave out old turns": (id, reply) => resume(id, reply, { shorten: true }),
  "Start a new chat": startAnew,
  "Edit the message": (id, reply) => editQuestion(id, conversations.get(id).messages[reply.parent]),
  "Open the settings": openSettings,
};

/** The `text`, whether it is a `fault`, and the `offers`; or nothing. Only the `last` reply is worth continuing. */
export function ending(reply, { last, hasOldTurns }) {
  const { error, overflow, finish, timings } = reply;
  const more = last && !isEmpty(reply) ? ["Continue"] : [];
  const room = [...(hasOldTurns ? ["Leave out old turns"] : []), "Start a new chat"];
  if (overflow && overflow.context >= server.context) {
    const offers = {
      system: ["Open the settings", "Try again"],
      message: ["Edit the message"],
      reply: ["Start a new chat"],
    };
    return { text: error, fault: true, offers: offers[overflow.part] ?? room };
  }
  if (error) {
    const offers = [...more, "Try again"];
    const past = server.started > (reply.server ?? 0); // what an earlier start of the server said is no longer so
    if (!past) return { text: error, fault: true, offers };
    return { text: isEmpty(reply) ? "No reply was written." : "This reply was interrupted.", title: error, offers };
  }
  if (finish === "length") {
    const full = timings && timings.cache_n + timings.prompt_n + timings.predicted_n >= server.context;
    if (!full) return { text: "Cut off by the token limit.", offers: more };
    return { text: `Cut off: the context of ${counted(server.context, "token")} is full.`, offers: last ? room : [] };
  }
  if (finish === "stopped") return { text: "Stopped.", offers: more };
}
