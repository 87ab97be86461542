// Talks to the server. Paths are relative, so the page works under any prefix.

import { apiKey } from "./settings.js";

const PATIENCE_MS = 10000; // for the routes that never wait for the model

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
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError({ code: 0, message: "The server cannot be reached." });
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

/** The chunks of a streamed chat completion. Aborting `signal` closes the connection, which ends the generation. */
export async function* streamChat(request, signal) {
  const fields = { ...request, stream: true, return_progress: true, timings_per_token: true };
  const response = await send("v1/chat/completions", { method: "POST", body: JSON.stringify(fields), signal });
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
