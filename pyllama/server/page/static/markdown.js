// Shows Markdown that is still growing.

import { parse } from "./blocks.js";
import { CodeBlock } from "./code.js";
import { element, setChildren } from "./dom.js";
import { inline } from "./inline.js";
import { morph } from "./morph.js";

const BUILDERS = {
  paragraph: ({ text }) => element("p", { dir: "auto" }, inline(text)),
  heading: ({ level, text }) => element(`h${level}`, { dir: "auto" }, inline(text)),
  rule: () => element("hr"),
  code: (block) => new CodeBlock(block),
  quote: ({ blocks }) => element("blockquote", {}, blocks.map(build)),

  list({ start, items }) {
    const entries = items.map(({ number, blocks }) =>
      element("li", number ? { value: number } : {}, blocks.map(build)),
    );
    return start === null ? element("ul", {}, entries) : element("ol", { start }, entries);
  },

  table({ columns, head, rows }) {
    const cell = (tag, text, i) => element(tag, { className: columns[i] ?? "" }, inline(text));
    const row = (tag, cells) =>
      element(
        "tr",
        {},
        cells.map((text, i) => cell(tag, text, i)),
      );
    const body = rows.map((cells) => row("td", cells));
    const table = element("table", {}, element("thead", {}, row("th", head)), element("tbody", {}, body));
    return element("div", { className: "wide" }, table);
  },
};

const build = (block) => BUILDERS[block.kind](block);

export class Markdown {
  node = element("div", { className: "markdown" });
  #text = "";
  #shown = [];

  /** Only what has changed is touched, so the reader can select and copy while the reply goes on. */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#shown = parse(text).map((block, i) => {
      const [before, key] = [this.#shown[i], JSON.stringify(block)];
      return before?.key === key ? before : { key, node: morph(before?.node, build(block)) };
    });
    const nodes = this.#shown.map(({ node }) => node);
    setChildren(this.node, nodes);
  }
}
