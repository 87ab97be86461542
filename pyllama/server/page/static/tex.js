// Finds formulas in a model's text, and tells them from prices, shell variables and escaped brackets.

const MAX_LINES = 100;
const ENVIRONMENTS = String.raw`(?:equation|align|aligned|gather|multline|eqnarray|cases|[pbv]?matrix)\*?`;

// Every repeat is bounded, so that no text takes quadratic time.
export const FORMULA = new RegExp(
  [
    /\$\$[^`]{1,4000}?\$\$/.source,
    /\\\[(?!\w[\w ,.]{0,200}\\\]| [a-z]{2,9} \\\])[^`]{1,4000}?\\\]/.source,
    /\\\((?! [a-z]{2,9} \\\))[^`]{1,1000}?\\\)/.source,
    String.raw`\\begin\{(?<environment>${ENVIRONMENTS})\}[^]{1,4000}?\\end\{\k<environment>\}`,
    /(?<![\w$])\$(?!\s|\d[\d.,]{0,20}[kKM]?,? \(?[a-zA-Z]{2})[^$`\n]{1,500}(?<![\s\\(])\$(?![\w${(])/.source,
    /(?<![\w$])\$ (?=[^$`\n]{0,500}[\\^=])[^$`\n]{1,500} \$(?![\w$])/.source,
  ].join("|"),
);

const DISPLAY_START = new RegExp(String.raw`\$\$|(?<!\\)\\\[|\\begin\{${ENVIRONMENTS}\}`);

/** The `text` between the delimiters of a match of FORMULA, and whether it is on `display`, in a line of its own. */
export function readFormula(written) {
  const display = DISPLAY_START.exec(written)?.index === 0;
  if (written.startsWith("\\begin")) return { text: written, display };
  const width = display || written[0] === "\\" ? 2 : 1;
  return { text: written.slice(width, -width).trim(), display };
}

/** The line that ends a formula which line `at` leaves open, or else `at`. The lines between are no Markdown. */
export function formulaEnd(lines, at, isCode) {
  if (!DISPLAY_START.test(lines[at])) return at;
  const rest = lines[at].replace(/`[^`]{0,500}`/g, "").replace(new RegExp(FORMULA, "g"), "");
  const [opener] = DISPLAY_START.exec(rest) ?? [];
  if (!opener) return at;
  const closer = opener.replace("[", "]").replace("begin", "end");
  const alone = rest.trim() === opener;
  for (let line = at + 1; line < Math.min(lines.length, at + MAX_LINES); line++) {
    if (lines[line].includes(closer)) return line;
    if (isCode(lines[line]) || !(alone || lines[line].trim())) break;
  }
  return at;
}
