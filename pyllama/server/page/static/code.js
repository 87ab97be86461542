// A block of code. It stays the same element while it grows, and its colours follow a little behind its text.

import { copyButton, element, setText } from "./dom.js";
import { morphChildren } from "./morph.js";
import { render } from "./render.js";
import { sleep } from "./timing.js";

const PAUSE_MS = 1000; // between two colourings of a growing block

export class CodeBlock extends HTMLElement {
  #block;
  #runs = []; // each a class and its text
  #colouring = false;
  #caption = element("span");
  #code = element("code");

  constructor(block) {
    super();
    const copy = copyButton("Copy code", () => this.#block.text);
    this.append(element("figure", {}, element("figcaption", {}, this.#caption, copy), element("pre", {}, this.#code)));
    this.#block = block;
    this.#draw();
  }

  take(fresh) {
    if (fresh.#block.info !== this.#block.info) return false;
    if (fresh.#block.text === this.#block.text) return true;
    this.#block = fresh.#block;
    this.#draw();
    this.#colour();
    return true;
  }

  connectedCallback() {
    this.#colour();
  }

  async #colour() {
    const [language] = /^[\w+#-]{1,100}/.exec(this.#block.info.toLowerCase()) ?? [];
    if (!language || this.#colouring) return;
    this.#colouring = true;
    for (let text; this.isConnected && text !== this.#block.text; await sleep(PAUSE_MS)) {
      text = this.#block.text;
      this.#runs = (await render({ kind: "code", language, text })) ?? [];
      this.#draw();
    }
    this.#colouring = false;
  }

  /** Runs count only as far as they spell the text, so what is shown is always what is copied. */
  #draw() {
    const { info, text } = this.#block;
    const nodes = [];
    let at = 0;
    for (const [className, run] of this.#runs) {
      if (!text.startsWith(run, at)) break;
      nodes.push(className ? element("span", { className }, run) : new Text(run));
      at += run.length;
    }
    setText(this.#caption, info);
    morphChildren(this.#code, [...nodes, new Text(text.slice(at))]);
  }
}

customElements.define("code-block", CodeBlock);
