// Has the server typeset formulas and colour code. What comes back is data, from which the page builds its own nodes.

import { post } from "./api.js";
import { server } from "./connection.js";
import { sleep, waitUntil } from "./timing.js";

// The server's limits.
const MAX_ITEMS = 64;
const MAX_LENGTH = { formula: 4000, code: 100000 };

const MAX_KEPT = 1000;
const RETRY_MS = 2000;
const PASSING_FAULTS = [0, 401, 502, 503];

const results = new Map(); // promises, by their item as JSON, the oldest first
const queue = [];
let working = false;

/** The server's result, or null if there is none to be had. While the server is away, this waits for it. */
export function render(item) {
  if (item.text.length > MAX_LENGTH[item.kind]) return Promise.resolve(null);
  const key = JSON.stringify(item);
  if (!results.has(key)) {
    if (results.size >= MAX_KEPT) results.delete(results.keys().next().value);
    results.set(key, new Promise((resolve) => queue.push({ item, resolve })));
    if (!working) work();
  }
  return results.get(key);
}

async function work() {
  working = true;
  await sleep(0); // the rest of the same reply joins the request
  while (queue.length) {
    const batch = queue.splice(-MAX_ITEMS); // the end of a conversation is what is in view
    const answers = await ask(batch.map(({ item }) => item));
    batch.forEach(({ resolve }, i) => resolve(answers[i] ?? null));
  }
  working = false;
}

async function ask(items) {
  for (;;) {
    try {
      return (await post("page/render", { items })).results;
    } catch (error) {
      if (!PASSING_FAULTS.includes(error.details?.code)) return [];
    }
    await sleep(RETRY_MS);
    await waitUntil(() => server.state === "ready");
  }
}
