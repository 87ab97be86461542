// Cuts Markdown into blocks. A block that is still being written, such as code without its last fence, counts already.

import { liftCode, PLACEHOLDER } from "./fences.js";
import { indentOf, isBlank, ITEM, outdent, until } from "./lines.js";
import { alignments, table } from "./tables.js";
import { formulaEnd } from "./tex.js";

const MAX_DEPTH = 12; // of lists and quotes; what lies deeper is shown as it was written

const HEADING = /^ {0,3}(#{1,6}) +(.*)/s;
const UNDERLINE = /^ {0,3}(?:(={3,})|-{3,}) *$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;

const isCode = (line) => PLACEHOLDER.test(line);

/** Each block has a `kind`, and the rest depends on that. */
export function parse(text) {
  const code = [];
  return blocks(liftCode(text.replaceAll("\0", "\ufffd").split(/\r\n?|\n/), code), 0, code);
}

function blocks(lines, depth, code) {
  const found = [];
  for (let at = 0; (at = until(lines, at, (line) => !isBlank(line))) < lines.length;) {
    let block;
    READERS.some((read) => (block = read(lines, at, depth, code)));
    found.push(block);
    at = block.end;
  }
  return found;
}

function startsBlock(lines, at) {
  return [PLACEHOLDER, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(lines[at])) || alignments(lines, at);
}

// A reader gives the block that starts at line `at`, with the line after it as `end`, or nothing.
const READERS = [fenced, indented, heading, rule, quote, list, table, paragraph];

function fenced(lines, at, depth, code) {
  if (isCode(lines[at])) return { ...code[PLACEHOLDER.exec(lines[at])[1]], end: at + 1 };
}

/** Only outside lists, where models indent freely without meaning code. */
function indented(lines, at, depth) {
  if (depth || indentOf(lines[at]) < 4 || ITEM.test(lines[at]) || /^\s*(\$\$|\\\[)/.test(lines[at])) return;
  const end = until(lines, at, (line) => isCode(line) || (!isBlank(line) && indentOf(line) < 4));
  const code = lines.slice(at, end).map((line) => outdent(line, 4));
  return { kind: "code", info: "", text: code.join("\n").trimEnd(), end };
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return { kind: "heading", level: marks.length, text: text.replace(/ #{1,6}$/, "").trim(), end: at + 1 };
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return { kind: "rule", end: at + 1 };
}

function quote(lines, at, depth, code) {
  if (depth > MAX_DEPTH || !QUOTE.test(lines[at])) return;
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { kind: "quote", blocks: blocks(liftCode(inner, code), depth + 1, code), end };
}

function list(lines, at, depth, code) {
  const first = ITEM.exec(lines[at])?.[2];
  if (depth > MAX_DEPTH || !first) return;
  const items = [];
  while (at < lines.length && !RULE.test(lines[at])) {
    const [lead, indent, marker] = ITEM.exec(lines[at]) ?? [];
    if (marker?.at(-1) !== first.at(-1)) break;
    const outside = (line, i) =>
      !isBlank(line) && indentOf(line) < indentOf(indent) + 2 && (isBlank(lines[i - 1]) || startsBlock(lines, i));
    const end = textEnd(lines, at, outside);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, indentOf(indent) + lead.length - indent.length));
    const number = marker === first ? null : parseInt(marker); // a list that repeats its first number counts on
    items.push({ number, blocks: blocks([lines[at].slice(lead.length), ...rest], depth + 1, code) });
    at = end;
  }
  return { kind: "list", start: /\d/.test(first) ? parseInt(first) : null, items, end: at };
}

function paragraph(lines, at) {
  const end = textEnd(lines, at, (line, i) => isBlank(line) || UNDERLINE.test(line) || startsBlock(lines, i));
  const trimmed = lines.slice(at, end).map((line) => line.trim());
  const underline = UNDERLINE.exec(lines[end] ?? "");
  if (underline) return { kind: "heading", level: underline[1] ? 1 : 2, text: trimmed.join("\n"), end: end + 1 };
  return { kind: "paragraph", text: trimmed.join("\n"), end };
}

/** The first line after `at` that `ends` and is not inside a formula. */
function textEnd(lines, at, ends) {
  do at = formulaEnd(lines, at, isCode) + 1;
  while (at < lines.length && !ends(lines[at], at));
  return at;
}
