// Colours comments, strings, numbers and keywords. It knows families of languages, not their grammars.

import { element } from "./dom.js";

const MAX_LENGTH = 20000; // longer code stays plain, since it is coloured anew for each token that arrives

const KEYWORDS = `and as async await break case catch class const continue def default defer del do done elif else
  end enum esac except export extends false fi finally fn for from func function if impl import in interface is lambda
  let match mut namespace new nil none not null or package pass private pub public raise return self static struct
  switch then this throw trait true try type use using var void while with yield None True False
  SELECT FROM WHERE JOIN ON GROUP ORDER BY INSERT INTO UPDATE DELETE CREATE TABLE AS AND OR NOT NULL`;

const DOUBLE = /"(?:\\.|[^"\\\n]){0,500}"/;
const SINGLE = /'(?:\\.|[^'\\\n]){0,500}'/;
const SLASHES = /\/\/.*|\/\*[^]*?(?:\*\/|$)/;

const FAMILIES = [
  family("python py bash sh shell zsh ruby rb perl r yaml yml toml dockerfile makefile", /(?<!\S)#.*/, [
    /"""[^]*?(?:"""|$)/,
    DOUBLE,
    SINGLE,
  ]),
  family("javascript js jsx typescript ts tsx json go php dart", SLASHES, [DOUBLE, SINGLE, /`[^`]*`/]),
  // Here a single quote holds one character, or starts one of Rust's lifetimes.
  family("c cpp c++ cuda csharp cs java kotlin scala swift rust rs zig", SLASHES, [DOUBLE, /'\\?.'/]),
  family("sql lua haskell", /--.*/, [DOUBLE, SINGLE]),
];

function family(names, comment, strings) {
  const pattern = [
    `(?<comment>${comment.source})`,
    `(?<string>${strings.map((string) => string.source).join("|")})`,
    String.raw`(?<number>\b\d[\w.]*)`,
    String.raw`(?<keyword>(?<!\.)\b(?:${KEYWORDS.split(/\s+/).join("|")})\b)`,
  ];
  return { names: names.split(" "), pattern: new RegExp(pattern.join("|"), "g") };
}

/** The nodes and strings that show `code`. */
export function highlight(code, language) {
  const known = FAMILIES.find(({ names }) => names.includes(language.toLowerCase()));
  if (!known || code.length > MAX_LENGTH) return [code];
  const nodes = [];
  let at = 0;
  for (const match of code.matchAll(known.pattern)) {
    const className = Object.keys(match.groups).find((name) => match.groups[name]);
    nodes.push(code.slice(at, match.index), element("span", { className }, match[0]));
    at = match.index + match[0].length;
  }
  return [...nodes, code.slice(at)];
}
