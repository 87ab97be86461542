// Shows Markdown that is still growing.

import { parse } from "./blocks.js";
import { copyButton, element, setChildren } from "./dom.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";

const BUILDERS = {
  paragraph: ({ text }) => element("p", { dir: "auto" }, inline(text)),
  heading: ({ level, text }) => element(`h${level}`, { dir: "auto" }, inline(text)),
  rule: () => element("hr"),
  formula: ({ text }) => element("div", { className: "formula" }, text),
  quote: ({ blocks }) => element("blockquote", {}, blocks.map(build)),

  list({ start, items }) {
    const entries = items.map((blocks) => element("li", {}, blocks.map(build)));
    return start === null ? element("ul", {}, entries) : element("ol", { start }, entries);
  },

  code({ language, text }) {
    const copy = copyButton("Copy code", () => text);
    return element(
      "figure",
      {},
      element("figcaption", {}, element("span", {}, language), copy),
      element("pre", {}, element("code", {}, highlight(text, language))),
    );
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

  /** Only the blocks that changed are built anew, so the reader can select and copy while the reply goes on. */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#shown = parse(text).map((block, i) =>
      this.#shown[i]?.source === block.source ? this.#shown[i] : { source: block.source, node: build(block) },
    );
    const nodes = this.#shown.map(({ node }) => node);
    setChildren(this.node, nodes);
  }
}
