// Reads a Markdown table.

import { until } from "./lines.js";
import { FORMULA } from "./tex.js";

const MAX_COLUMNS = 64;
const ALIGNMENT = /^(:?)-+(:?)$/;
const PIPES = /\\?\|/g;
const PIPES_OR_SPANS = new RegExp(`(?<ticks>\`{1,3})[^]{1,500}?\\k<ticks>|${FORMULA.source}|${PIPES.source}`, "g");

function split(line, pattern) {
  const found = [];
  let start = 0;
  for (const { 0: token, index } of line.matchAll(pattern)) {
    if (token !== "|") continue;
    if (index) found.push(line.slice(start, index));
    start = index + 1;
  }
  if (start < line.length) found.push(line.slice(start));
  // In a formula, \| is a norm.
  const unescape = (token) => (/^`|^\\\|$/.test(token) ? token.replaceAll("\\|", "|") : token);
  return found.map((cell) => cell.trim().replace(PIPES_OR_SPANS, unescape));
}

/** A pipe in code or in a formula parts no cells, unless the row has the right `count` of them only if it does. */
function cells(line, count) {
  const [careful, plain] = [PIPES_OR_SPANS, PIPES].map((pattern) => split(line.trim(), pattern));
  return plain.length === count ? plain : careful;
}

/** How each column is aligned, if a table starts at this line. */
export function alignments(lines, at) {
  if (!lines[at].includes("|") || !/^[-:|\s]+$/.test(lines[at + 1] ?? "") || !lines[at + 1].includes("|")) return;
  const marks = split(lines[at + 1].trim(), PIPES).map((cell) => ALIGNMENT.exec(cell));
  if (!marks.length || marks.includes(null) || marks.length > MAX_COLUMNS) return;
  if (marks.length !== cells(lines[at], marks.length).length) return;
  return marks.map(([, left, right]) => (right ? (left ? "center" : "right") : ""));
}

export function table(lines, at) {
  const columns = alignments(lines, at);
  if (!columns) return;
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const [head, ...rows] = [lines[at], ...lines.slice(at + 2, end)].map((line) => cells(line, columns.length));
  return { kind: "table", columns, head, rows, end };
}
