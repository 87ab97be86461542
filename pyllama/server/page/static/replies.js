// Has the model write replies. They go on while another conversation, or the status, is shown.

import { streamChat } from "./api.js";
import { check, mustWait, server } from "./connection.js";
import { diagnose, findCut, isTooLong } from "./overflow.js";
import { advance, noteSpeed } from "./progress.js";
import { requestFor } from "./prompt.js";
import { begin, end, save, share } from "./runs.js";
import { conversations, update } from "./store.js";
import { waitUntil } from "./timing.js";

const TICK_MS = 1000; // for the time left
const SAVE_MS = 2000; // the most of a reply that a crash of the browser loses
const LEAVING_MS = 30000; // a page may also stay after all

// A browser cuts a page's connections as it leaves, which is no fault of the network.
let leftAt = 0;
addEventListener("beforeunload", () => (leftAt = Date.now()));
const isLeaving = (error) => error.details?.code === 0 && Date.now() < leftAt + LEAVING_MS;

/**
 * Writes the `stored` reply, or the rest of it, and gives it once it has ended. A failure becomes its `error`, and
 * `server` then tells which start of the server that was. With `shorten`, old turns are left out first.
 */
export async function write(id, stored, { shorten = false } = {}) {
  // It counts as stopped until the server says otherwise, which is also right if the page is closed meanwhile.
  const reply = { ...stored, error: null, overflow: null, finish: "stopped" };
  const [run, signal] = begin(id, reply);
  const timers = [setInterval(share, TICK_MS, run), setInterval(() => run.unsaved && keep(run), SAVE_MS)];
  try {
    if (shorten) {
      const place = await findCut(conversations.get(id), reply, signal);
      await update(id, (conversation) => (conversation.cutAfter = place));
    }
    await receive(run, signal);
  } catch (error) {
    if (!signal.aborted && !isLeaving(error)) Object.assign(reply, await explain(run, error, signal));
  }
  timers.forEach(clearInterval);
  if (reply.timings) noteSpeed(reply.timings);
  await end(run);
  return reply;
}

function keep(run) {
  run.unsaved = false;
  save(run);
}

/** A server that is loading, or wants a key, is waited for. */
async function receive(run, signal) {
  for (;;) {
    await waitUntil(() => !mustWait() || signal.aborted);
    try {
      for await (const chunk of streamChat(requestFor(conversations.get(run.id), run.reply), signal)) take(run, chunk);
      return;
    } catch (error) {
      if (signal.aborted || !error.details?.code) throw error;
      await check();
      if (run.progress || !mustWait()) throw error;
    }
  }
}

async function explain({ id, reply }, error, signal) {
  const failure = { error: error.message, server: server.started };
  if (!isTooLong(error)) {
    check();
    return failure;
  }
  const unknown = { overflow: { part: "conversation", context: server.context } };
  return { ...failure, ...(await diagnose(conversations.get(id), reply, signal).catch(() => unknown)) };
}

function take(run, chunk) {
  const { reply } = run;
  const { delta, finish_reason } = chunk.choices?.[0] ?? {};
  reply.content += delta?.content ?? "";
  reply.reasoning += delta?.reasoning_content ?? "";
  reply.finish = finish_reason ?? reply.finish;
  reply.timings = chunk.timings ?? reply.timings;
  if (chunk.prompt_progress) run.progress = advance(run.progress, chunk.prompt_progress);
  if (delta?.reasoning_content) {
    run.thinkingSince ??= performance.now() - 1000 * (reply.thinkingSeconds ?? 0);
    reply.thinkingSeconds = (performance.now() - run.thinkingSince) / 1000;
  }
  run.writing ||= Boolean(delta?.content || delta?.reasoning_content);
  run.unsaved = true;
  share(run);
}
