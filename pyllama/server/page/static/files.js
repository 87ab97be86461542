// Text files that go with a message. Each has a `name` and its `text`; a long paste is one too, marked as `pasted`.

import { element } from "./dom.js";
import { bytes, counted } from "./format.js";

export const MAX_FILES = 32; // in one message
const MAX_BYTES = 4 * 2 ** 20;

const plainLines = (text) => text.replace(/\r\n?/g, "\n");

function decode(content) {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(content);
  } catch {
    return null;
  }
}

/** Throws an error whose message names the file and says what is wrong with it. */
export async function readText(file, maxBytes = MAX_BYTES) {
  const refuse = (reason) => {
    throw new Error(`“${file.name}” ${reason}.`);
  };
  if (file.size > maxBytes) refuse(`has ${bytes(file.size)}, and the limit is ${bytes(maxBytes)}`);
  const content = await file.arrayBuffer().catch(() => refuse("is a folder, or cannot be read"));
  const text = decode(content);
  if (text === null || text.includes("\0")) refuse("is not text in UTF-8. If it is text, save it as UTF-8");
  if (!text) refuse("is empty");
  return plainLines(text);
}

export const pastedFile = (text) => ({ name: "Pasted text", text: plainLines(text), pasted: true });

/** Folded. The text is laid out only once it is unfolded. */
export function fileView({ name, text }, ...buttons) {
  const size = `${counted(text.trimEnd().split("\n").length, "line")}, ${bytes(new Blob([text]).size)}`;
  const summary = element("summary", {}, element("span", {}, name), " ", element("small", {}, size));
  const body = element("pre", { tabIndex: 0 });
  const details = element("details", { ontoggle: () => (body.textContent = details.open ? text : "") }, summary, body);
  return element("li", {}, details, buttons);
}
