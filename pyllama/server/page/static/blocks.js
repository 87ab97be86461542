// Cuts Markdown into blocks. A block that is still being written, such as code without its last fence, counts already.

const MAX_DEPTH = 12; // of lists and quotes; what lies deeper is shown as it was written
const MAX_COLUMNS = 64;

const FENCE = /^([ \t]*)(`{3,}(?![^`]*`)|~{3,}) *(\S*)/;
const FORMULA = /^ *(\$\$|\\\[) *$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const UNDERLINE = /^ {0,3}(?:(={3,})|-{3,}) *$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]*)([-*+]|\d{1,9}[.)])(?: {1,4}|\t|$)/;
const ALIGNMENT = /^(:?)-+(:?)$/;

const isBlank = (line) => !line.trim();
const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;

/** Tabs beyond the indent stay tabs, since a Makefile needs them. */
function outdent(line, most) {
  let cut = 0;
  for (let width = 0; width < most && /[ \t]/.test(line[cut]); cut++) width += indentOf(line[cut]);
  return line.slice(cut);
}

/** Each block has a `kind` and its `source`; the rest depends on the kind. */
export function parse(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [{ kind: "paragraph", text: lines.join("\n"), source: lines.join("\n") }];
  const found = [];
  for (let at = 0; at < lines.length;) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    let block;
    READERS.some((read) => (block = read(lines, at, depth)));
    found.push({ ...block, source: lines.slice(at, block.end).join("\n") });
    at = block.end;
  }
  return found;
}

/** The first line from `at` on that `ends`, or the number of lines. */
function until(lines, at, ends) {
  while (at < lines.length && !ends(lines[at], at)) at++;
  return at;
}

function startsBlock(lines, at) {
  return [FENCE, FORMULA, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(lines[at])) || alignments(lines, at);
}

// A reader gives the block that starts at line `at`, with the line after it as `end`, or nothing.
const READERS = [fenced, formula, indented, heading, rule, quote, list, table, paragraph];

function fenced(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (line) => /^\s*(`+|~+)\s*$/.exec(line)?.[1].startsWith(fence) && indentOf(line) < indentOf(indent) + 4;
  const last = until(lines, at + 1, closes);
  const code = lines.slice(at + 1, last).map((line) => outdent(line, indentOf(indent)));
  return { kind: "code", language, text: code.join("\n"), end: last + 1 };
}

function formula(lines, at) {
  if (!FORMULA.test(lines[at])) return;
  const last = until(lines, at + 1, (line) => ["$$", "\\]"].includes(line.trim()));
  return { kind: "formula", text: lines.slice(at + 1, last).join("\n"), end: last + 1 };
}

/** Only outside lists, where models indent freely without meaning code. */
function indented(lines, at, depth) {
  if (depth || indentOf(lines[at]) < 4 || ITEM.test(lines[at])) return;
  const end = until(lines, at, (line) => !isBlank(line) && indentOf(line) < 4);
  const code = lines.slice(at, end).map((line) => outdent(line, 4));
  return { kind: "code", language: "", text: code.join("\n").trimEnd(), end };
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return { kind: "heading", level: marks.length, text: text.replace(/ #{1,6}$/, "").trim(), end: at + 1 };
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return { kind: "rule", end: at + 1 };
}

function quote(lines, at, depth) {
  if (!QUOTE.test(lines[at])) return;
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { kind: "quote", blocks: blocks(inner, depth + 1), end };
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at])?.[2];
  if (!first) return;
  const items = [];
  while (at < lines.length && !RULE.test(lines[at])) {
    const [lead, indent, marker] = ITEM.exec(lines[at]) ?? [];
    if (marker?.at(-1) !== first.at(-1)) break;
    const outside = (line, i) =>
      !isBlank(line) && indentOf(line) < indentOf(indent) + 2 && (isBlank(lines[i - 1]) || startsBlock(lines, i));
    const end = until(lines, at + 1, outside);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, indentOf(indent) + lead.length - indent.length));
    items.push(blocks([lines[at].slice(lead.length), ...rest], depth + 1));
    at = end;
  }
  return { kind: "list", start: /\d/.test(first) ? parseInt(first) : null, items, end: at };
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** How each column is aligned, if a table starts at this line. */
function alignments(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return;
  const marks = cells(lines[at + 1]).map((cell) => ALIGNMENT.exec(cell));
  if (marks.includes(null) || marks.length > MAX_COLUMNS || marks.length !== cells(lines[at]).length) return;
  return marks.map(([, left, right]) => (right ? (left ? "center" : "right") : ""));
}

function table(lines, at) {
  const columns = alignments(lines, at);
  if (!columns) return;
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  return { kind: "table", columns, head: cells(lines[at]), rows: lines.slice(at + 2, end).map(cells), end };
}

function paragraph(lines, at) {
  const end = until(lines, at + 1, (line, i) => isBlank(line) || UNDERLINE.test(line) || startsBlock(lines, i));
  const trimmed = lines.slice(at, end).map((line) => line.trim());
  const underline = UNDERLINE.exec(lines[end] ?? "");
  if (underline) return { kind: "heading", level: underline[1] ? 1 : 2, text: trimmed.join("\n"), end: end + 1 };
  return { kind: "paragraph", text: trimmed.join("\n"), end };
}
