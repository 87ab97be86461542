// Has the model write replies. They go on while another conversation, or the status, is shown.

import { streamChat } from "./api.js";
import { check, isLoading } from "./connection.js";
import { history } from "./conversation.js";
import { chatRequest } from "./settings.js";
import { conversations, save, store } from "./store.js";

const SAVE_MS = 2000; // the most of a reply that a crash of the browser loses
const WAIT_MS = 200;

/** By conversation id: the `conversation`, its `reply`, the prompt's `progress`, and `stop()`. */
export const running = new Map();

/** False once it has been deleted, or changed in another tab. Saving it then would undo that. */
const isCurrent = (conversation) => conversations.get(conversation.id) === conversation;

store.addEventListener("change", () => {
  for (const run of running.values()) if (!isCurrent(run.conversation)) run.stop();
});

/** Fills in `reply`, and calls `onChange` whenever it has more to show. A failure becomes the reply's `error`. */
export async function write(conversation, reply, onChange) {
  const abort = new AbortController();
  const run = { conversation, reply, progress: null, stop: () => abort.abort() };
  const keep = () => isCurrent(conversation) && save(conversation);
  // It counts as stopped until the server says otherwise, which is also right if the page is closed meanwhile.
  Object.assign(reply, { error: null, finish: "stopped" });
  running.set(conversation.id, run);
  save(conversation);
  const saving = setInterval(keep, SAVE_MS);
  addEventListener("pagehide", keep);
  try {
    while (isLoading() && !abort.signal.aborted) await new Promise((wake) => setTimeout(wake, WAIT_MS));
    for await (const chunk of streamChat(chatRequest(history(conversation, reply)), abort.signal)) {
      take(run, chunk);
      onChange();
    }
  } catch (error) {
    if (!abort.signal.aborted) {
      reply.error = error.message;
      check();
    }
  }
  clearInterval(saving);
  removeEventListener("pagehide", keep);
  running.delete(conversation.id);
  keep();
  onChange();
}

function take(run, chunk) {
  const { reply } = run;
  const { delta, finish_reason } = chunk.choices?.[0] ?? {};
  reply.content += delta?.content ?? "";
  reply.reasoning += delta?.reasoning_content ?? "";
  reply.finish = finish_reason ?? reply.finish;
  reply.timings = chunk.timings ?? reply.timings;
  run.progress = chunk.prompt_progress ?? run.progress;
  if (delta?.reasoning_content) {
    run.thinkingSince ??= performance.now();
    reply.thinkingSeconds = (performance.now() - run.thinkingSince) / 1000;
  }
}
