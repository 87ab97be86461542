// Talks to the server. Paths are relative, so the page works under any prefix.

import { apiKey } from "./settings.js";

const PATIENCE_MS = 10000; // for the routes that never wait for the model
const MAX_BODY_BYTES = 16 * 2 ** 20; // the server's limit, past which it closes the connection in mid-request

/** `details` is the server's error object. Its `code` is the HTTP status, or 0 if no answer came. */
export class ApiError extends Error {
  constructor(details) {
    const text = String(details.message);
    super(text.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1)).replace(/(?<![.?!])$/, "."));
    this.details = details;
  }
}

async function send(path, options) {
  // A header holds bytes, one to a character. Authorization is left free for a proxy's own login.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey()));
  const headers = { "Content-Type": "application/json", ...(key && { "X-Api-Key": key }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch((error) => {
    const silent = error.name === "TimeoutError";
    const message = silent ? "The server has stopped answering. It may be frozen." : "The server cannot be reached.";
    throw new ApiError({ code: 0, message });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw new ApiError({
    message: `The server answered with status ${response.status}.`,
    ...body?.error,
    code: response.status,
  });
}

export async function get(path) {
  return (await send(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

function sendJson(path, fields, signal) {
  const body = new TextEncoder().encode(JSON.stringify(fields));
  if (body.length > MAX_BODY_BYTES) throw new ApiError({ code: 413, message: "The request is too large." });
  return send(path, { method: "POST", body, signal });
}

export const post = async (path, fields, signal) => (await sendJson(path, fields, signal)).json();

/** The chunks of a streamed chat completion. Aborting `signal` closes the connection, which ends the generation. */
export async function* streamChat(request, signal) {
  const fields = { ...request, stream: true, return_progress: true, timings_per_token: true };
  const response = await sendJson("v1/chat/completions", fields, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError({ code: 0, message: "The connection was lost before the reply ended." });
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}
