// Whether a star, an underscore or a backslash is Markdown. Models also write products, names, patterns and paths
// without backticks, so this is stricter than CommonMark: in doubt, the character is shown.

const WORD = /[\p{Script=Latin}\p{Script=Greek}\p{Script=Cyrillic}\p{N}]/u; // of scripts that put spaces between words
const LETTER = /[\p{L}\p{N}]/u;
const REACH = 200; // characters that are looked at on either side of a backslash

/** For a run of marks, with the text just `earlier` and just `later`. */
export function opens(run, earlier, later) {
  const [before, after] = neighbours(earlier, later);
  if (/\s/.test(after) || before === "\\" || isQuoted(before, after)) return false;
  if (run[0] === "_") return !LETTER.test(before);
  if (run === "*") return !WORD.test(before) && !/[!#-&)+,.;=?@\]^}]/.test(before) && !/[/.,)\]]/.test(after);
  return !WORD.test(before) && !/[)\]]/.test(before) && !later.startsWith("/*");
}

export function closes(run, earlier, later) {
  const [before, after] = neighbours(earlier, later);
  if (/\s/.test(before) || isQuoted(before, after)) return false;
  if (run[0] === "_") return !LETTER.test(after);
  if (run === "*") return !WORD.test(after) && !/[/\\]/.test(before);
  const startOfWord = /\*\*\p{L}+$/u.test(earlier) && /\p{L}/u.test(after); // as in **N**ASA
  return !WORD.test(after) || startOfWord || before === ":";
}

const neighbours = (earlier, later) => [earlier.at(-1) ?? " ", later[0] ?? " "];

const isQuoted = (before, after) => before === after && /["'/]/.test(before);

/** Whether the backslash at `at` only keeps the next character from being read as Markdown. */
export function escapes(text, at) {
  const [earlier, later] = [text.slice(Math.max(0, at - REACH), at), text.slice(at, at + REACH)];
  if (/^\\[-+] /.test(later)) return /(^|\n)$/.test(earlier);
  if (later.startsWith("\\. ")) return /(^|\n)\d+$/.test(earlier);
  if (!/^\\[*_`|$#~[\]<>]/.test(later)) return false;
  const word = earlier.split(/\s/).at(-1) + later.split(/\s/)[0];
  const isPath = /\\[\p{L}\p{N}\\]|\b[A-Z]:\\|^[.~]+\\|%\\|\\__/u.test(word);
  return !isPath;
}
