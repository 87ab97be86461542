// Conversations as files: JSON, which has everything and can be read back, and Markdown, for people.

import { branch, ROOT, title } from "./conversation.js";
import { fullText } from "./prompt.js";

const FORMAT = "pyllama conversations";
const VERSION = 1;
const MAX_CONVERSATIONS = 10000;
const MAX_MESSAGES = 10000; // in one conversation, with all versions

export const toJson = (conversations) => JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, 1);

/** The versions that are shown. */
export function toMarkdown(conversation) {
  const sections = branch(conversation).flatMap((message) => [
    message.role === "user" ? "## You" : "## Model",
    message.reasoning.trim() && message.reasoning.trim().replace(/^/gm, "> "),
    withFenceClosed(fullText(message)),
  ]);
  return `${[`# ${title(conversation).replace(/\s+/g, " ")}`, ...sections].filter(Boolean).join("\n\n")}\n`;
}

/** A reply that was cut off inside code would make code of all that follows. */
function withFenceClosed(text) {
  let open = "";
  for (const [, fence, info] of text.matchAll(/^ {0,3}(`{3,}|~{3,})([^`\n]*)$/gm)) {
    if (!open) open = fence;
    else if (fence.startsWith(open) && !info.trim()) open = "";
  }
  return open ? `${text}\n${open}` : text;
}

// A reader takes a value and its path. It gives a copy with only the known fields, or throws what is wrong.

function demand(holds, path, wanted) {
  if (!holds) throw new Error(`${path} must be ${wanted}`);
}

const such = (wanted, fits) => (value, path) => {
  demand(fits(value), path, wanted);
  return value;
};
const text = such("text", (value) => typeof value === "string");
const number = such("a number", Number.isFinite);
const optional = (read) => (value, path) => (value == null ? value : read(value, path));

const list = (read, most) => (value, path) => {
  demand(Array.isArray(value) && value.length <= most, path, `a list of at most ${most} entries`);
  return value.map((entry, i) => read(entry, `${path}[${i}]`));
};

const record = (readers) => (value, path) => {
  demand(typeof value === "object" && value, path, "an object");
  const fields = Object.entries(readers).map(([name, read]) => [name, read(value[name], `${path}.${name}`)]);
  return Object.fromEntries(fields.filter(([, field]) => field !== undefined));
};

const timings = (value, path) => {
  const names = Object.keys(value);
  return record(Object.fromEntries(names.map((name) => [name, optional(number)])))(value, path);
};

const part = such("a part of a prompt", (name) => ["system", "message", "reply", "conversation"].includes(name));

const message = record({
  place: number,
  parent: number,
  role: text,
  content: text,
  reasoning: text,
  files: optional(list(record({ name: text, text, pasted: (value) => value === true || undefined }), 1000)),
  error: optional(text),
  overflow: optional(record({ part, context: optional(number) })),
  finish: optional(text),
  timings: optional(timings),
  thinkingSeconds: optional(number),
  server: optional(number),
  revision: optional(number),
});

const fields = record({
  id: such("letters and digits", (id) => typeof id === "string" && /^\w{1,64}$/.test(id)),
  updated: such("a time in milliseconds", (time) => Number.isFinite(time) && Math.abs(time) < 8e15),
  title: optional(text),
  cutAfter: optional(number),
  messages: list(message, MAX_MESSAGES),
  leaf: number,
});

/** The messages must make a tree in which questions and replies take turns. */
function conversation(value, path) {
  const read = fields(value, path);
  const { messages, leaf } = read;
  for (const [i, { place, parent, role, files }] of messages.entries()) {
    const at = `${path}.messages[${i}]`;
    const expected = messages[parent]?.role === "user" ? "assistant" : "user";
    demand(place === i, `${at}.place`, i);
    demand(parent === ROOT || (parent < i && messages[parent]), `${at}.parent`, `${ROOT} or an earlier place`);
    demand(role === expected, `${at}.role`, `"${expected}"`);
    demand(files !== null, `${at}.files`, "a list");
  }
  demand(messages[leaf]?.role === "assistant", `${path}.leaf`, "the place of a reply");
  return read;
}

/** The conversations of an exported file. Throws what is wrong with it. */
export function fromJson(json) {
  let file;
  try {
    file = JSON.parse(json);
  } catch (error) {
    throw new Error(`it is not JSON (${error.message})`);
  }
  if (file?.format !== FORMAT) throw new Error("it was not exported by this page");
  demand(file.version === VERSION, "its version", `the number ${VERSION}`);
  return list(conversation, MAX_CONVERSATIONS)(file.conversations, "conversations");
}
