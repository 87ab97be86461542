// What the readers of Markdown need to know of a line.

export const ITEM = /^([ \t]*)([-*+]|\d{1,9}[.)])(?: {1,4}|\t|$)/;

export const isBlank = (line) => !line.trim();

export const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;

/** Tabs beyond the indent stay tabs, since a Makefile needs them. */
export function outdent(line, most) {
  let cut = 0;
  for (let width = 0; width < most && /[ \t]/.test(line[cut]); cut++) width += indentOf(line[cut]);
  return line.slice(cut);
}

/** The first line from `at` on that `ends`, or the number of lines. */
export function until(lines, at, ends) {
  while (at < lines.length && !ends(lines[at], at)) at++;
  return at;
}
