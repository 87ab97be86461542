// The Markdown inside a line: emphasis, code, formulas and links. HTML stays text, and an image becomes a link to it.

import { element } from "./dom.js";
import { Formula } from "./formula.js";
import { closes, escapes, opens } from "./marks.js";
import { FORMULA } from "./tex.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];
const MAX_OPEN = 32; // marks that wait for their partner; this bounds both the nesting and the search
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };

// Every repeat that can fail is bounded, so that no text takes quadratic time.
const TOKEN = new RegExp(
  Object.entries({
    formula: FORMULA,
    backslash: /\\/,
    name: /(?<!\w)__\w{1,100}__(?!\w)/,
    ticks: /`+/,
    mark: /\*+|_+|~+/,
    open: /!?\[/,
    close: /\]/,
    lineBreak: /<br ?\/?>/,
    address: /<(?:https?|mailto):[^\s<>]{1,2000}>|\bhttps?:\/\/(?:[^\s<>()[\]`]|\([^\s<>()]{0,200}\)){1,2000}/,
    entity: new RegExp(`&(?:${Object.keys(ENTITIES).join("|")});`),
  })
    .map(([name, pattern]) => `(?<${name}>${pattern.source})`)
    .join("|"),
  "g",
);
const TARGET = /\( ?(?:<([^<>\n]{0,2000})>|((?:[^\s()]|\([^\s()]{0,200}\)){0,2000}))(?: "[^"\n]{0,200}")? ?\)/y;

/** The nodes and strings that show `text`. */
export function inline(text) {
  const reader = new Reader(text);
  while (reader.at < text.length) reader.next();
  return joinStrings(reader.nodes);
}

/** Marks without a partner are left as strings, and each would cost a text node. */
function joinStrings(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
    else joined.push(node);
  }
  return joined;
}

class Reader {
  at = 0;
  nodes = [];
  waiting = []; // opening marks, as their character and the place of their text in `nodes`

  constructor(text) {
    this.text = text;
  }

  next() {
    TOKEN.lastIndex = this.at;
    const match = TOKEN.exec(this.text);
    const before = this.text.slice(this.at, match?.index);
    if (before) this.nodes.push(before);
    this.at += before.length;
    if (!match) return;
    this.at += match[0].length;
    this[Object.keys(match.groups).find((name) => match.groups[name])](match[0]);
  }

  formula(token) {
    const formula = new Formula(token);
    // One on display breaks the line by itself.
    if (formula.display && this.nodes.at(-1)?.endsWith?.("\n")) this.nodes.push(this.nodes.pop().slice(0, -1));
    if (formula.display && this.text[this.at] === "\n") this.at++;
    this.nodes.push(formula);
  }

  backslash(token) {
    this.nodes.push(escapes(this.text, this.at - 1) ? this.text[this.at++] : token);
  }

  /** Such as __init__. */
  name(token) {
    this.nodes.push(token);
  }

  entity(token) {
    this.nodes.push(ENTITIES[token.slice(1, -1)]);
  }

  lineBreak() {
    this.nodes.push(element("br"));
  }

  ticks(token) {
    const runs = /`+/g;
    runs.lastIndex = this.at;
    for (let run; (run = runs.exec(this.text));) {
      if (run[0] !== token) continue;
      const code = this.text.slice(this.at, run.index).replace(/^ (.+) $/s, "$1");
      this.at = runs.lastIndex;
      return this.nodes.push(element("code", {}, code));
    }
    this.nodes.push(token);
  }

  address(token) {
    const address = token[0] === "<" ? token.slice(1, -1) : token.replace(/[.,;:!?'"*_~]{1,20}$/, "");
    if (token[0] !== "<") this.at -= token.length - address.length;
    const url = safeUrl(address);
    this.nodes.push(url ? link(url, [address]) : address);
  }

  open(token) {
    this.wait("[", token);
  }

  close(token) {
    const found = this.waiting.findLastIndex(({ sign }) => sign === "[");
    TARGET.lastIndex = this.at;
    const target = found >= 0 && TARGET.exec(this.text);
    const url = target && safeUrl(target[1] ?? target[2]);
    if (!url) {
      if (found >= 0) this.waiting.splice(found, 1);
      return this.nodes.push(token);
    }
    const [opening, ...label] = this.nodes.splice(this.waiting.splice(found)[0].place);
    if (opening === "![") label.unshift(label.length ? "Image: " : "Image");
    this.at = TARGET.lastIndex;
    this.nodes.push(link(url, label));
  }

  mark(token) {
    const sign = token[0];
    if (sign === "~" ? token.length !== 2 : token.length > 3) return this.nodes.push(token);
    const start = this.at - token.length;
    const earlier = this.text.slice(Math.max(0, start - 40), start);
    const later = this.text.slice(this.at, this.at + 2);
    let left = token.length;
    while (left && closes(token, earlier, later)) {
      const found = this.waiting.findLastIndex((mark) => mark.sign === sign);
      if (found < 0) break;
      const { place } = this.waiting[found];
      if (token.length + this.nodes[place].length === 3) break; // one mark does not pair with two
      const used = Math.min(2, left, this.nodes[place].length);
      const tag = sign === "~" ? "del" : used === 2 ? "strong" : "em";
      this.nodes.push(element(tag, {}, this.nodes.splice(place + 1)));
      this.nodes[place] = this.nodes[place].slice(used);
      this.waiting.length = found + (this.nodes[place] ? 1 : 0);
      left -= used;
    }
    if (left && opens(token, earlier, later)) this.wait(sign, sign.repeat(left));
    else this.nodes.push(sign.repeat(left));
  }

  wait(sign, token) {
    if (this.waiting.push({ sign, place: this.nodes.length }) > MAX_OPEN) this.waiting.shift();
    this.nodes.push(token);
  }
}

/** Null unless the address is absolute and of a harmless scheme. */
function safeUrl(address) {
  const url = URL.canParse(address) && new URL(address);
  return url && SAFE_SCHEMES.includes(url.protocol) ? url.href : null;
}

function link(href, label) {
  const node = element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
  for (const inner of node.querySelectorAll("a")) inner.replaceWith(inner.textContent);
  return node;
}
