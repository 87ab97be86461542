// Takes fenced code out of Markdown before anything else reads it. Models put fences where CommonMark has none: in
// the middle of a line, inside one another, and indented in a list while the code is not.

import { indentOf, isBlank, ITEM, outdent } from "./lines.js";

const MAX_NESTING = 4;
const LANGUAGE = /^[a-z][\w+#-]{0,30}\s*$/i;
const PROSE = /^(markdown|md|mdx|text|txt)$/i; // languages in which fences are to be expected

/** A line that stands for a block of code, by its number. No text has this character. */
export const PLACEHOLDER = /^[ \t]*\0(\d+)$/;

/** The lines, with a placeholder for each block that has been added to `code`. Quotes are left for later. */
export function liftCode(lines, code) {
  const fences = lines.map(readFence);
  const lastCloser = fences.findLastIndex((fence) => fence?.closes);
  const left = [];
  for (let at = 0; at < lines.length; at++) {
    const opener = fences[at];
    if (!(opener?.opens || (opener?.names && at < lastCloser)) || /^\s*>/.test(lines[at])) {
      left.push(lines[at]);
      continue;
    }
    const end = blockEnd(lines, fences, at);
    const closer = fences[end];
    const inside = [...lines.slice(at + 1, end), ...(closer && !closer.alone ? [closer.before] : [])];
    const indent = inside.reduce(
      (least, line) => (isBlank(line) ? least : Math.min(least, indentOf(line))),
      opener.indent,
    );
    const text = inside.map((line) => outdent(line, indent)).join("\n");
    if (!opener.alone) left.push(opener.before);
    left.push(`${" ".repeat(opener.indent)}\0${code.push({ kind: "code", info: opener.after.trim(), text }) - 1}`);
    if (closer?.after.trim()) left.push(" ".repeat(opener.indent) + closer.after.trim());
    at = end;
  }
  return left;
}

/** What a line's fence could be, if it has one. */
function readFence(line) {
  const { 0: marks, index } = /`{3,}|~{3,}/.exec(line) ?? {};
  if (!marks) return null;
  const [before, after] = [line.slice(0, index), line.slice(index + marks.length)];
  const [item = "", indent] = ITEM.exec(before) ?? [];
  const alone = isBlank(before);
  const first = isBlank(before.slice(item.length));
  if (marks[0] === "`" ? after.includes("`") : !first) return null;
  const names = LANGUAGE.test(after);
  const announced = (names ? /[:：.!?*] ?$/ : /[:：] ?$/).test(before) && (names || isBlank(after));
  return {
    ...{ marks, before, after, alone, names },
    indent: indentOf(before) + item.length - (indent?.length ?? 0),
    opens: first || announced,
    closes: isBlank(after) ? alone || /[^\s:]$/.test(before) : alone && /^ \S+ \S/.test(after),
  };
}

/** The line of the fence that closes the block, or the number of lines while it is still being written. */
function blockEnd(lines, fences, at) {
  const prose = PROSE.test(fences[at].after.trim());
  const opensInner = (fence, line, depth) => {
    if (fence.names) return fence.alone || (prose && fence.opens);
    const introduced = /^#|:\s*$|^\s*$/.test(lines[line - 1]) && !isBlank(lines[line + 1] ?? "");
    return prose && !depth && fence.alone && introduced;
  };
  return findCloser(fences, at, opensInner) ?? (prose ? null : findCloser(fences, at, () => false)) ?? lines.length;
}

function findCloser(fences, at, opensInner) {
  const { marks, indent } = fences[at];
  for (let line = at + 1, depth = 0; line < fences.length && depth <= MAX_NESTING; line++) {
    const fence = fences[line];
    if (!fence?.marks.startsWith(marks) || (fence.alone && fence.indent >= indent + 4)) continue;
    if (opensInner(fence, line, depth)) depth++;
    else if (depth && (fence.alone || fence.closes)) depth--;
    else if (fence.closes) return line;
  }
  return null;
}
