// A formula. It shows as it was written until it is typeset, and stays so if it cannot be.

import { render } from "./render.js";
import { readFormula } from "./tex.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";

// TeX can name links, styles and colours. Only what lays a formula out is let through.
const TAGS = `math menclose mfrac mi mn mo mover mpadded mphantom mroot mrow mspace msqrt mstyle msub msubsup msup
  mtable mtd mtext mtr munder munderover`.split(/\s+/);
const ATTRIBUTES = `accent accentunder columnalign depth display displaystyle fence form height largeop linethickness
  lspace mathvariant maxsize minsize movablelimits notation rspace scriptlevel stretchy width`.split(/\s+/);

function build([tag, attributes, ...children]) {
  const node = document.createElementNS(MATHML, TAGS.includes(tag) ? tag : "mrow");
  for (const name of ATTRIBUTES) if (name in attributes) node.setAttribute(name, attributes[name]);
  node.append(...children.map((child) => (Array.isArray(child) ? build(child) : child)));
  return node;
}

export class Formula extends HTMLElement {
  #item;

  constructor(written) {
    super();
    this.#item = { kind: "formula", ...readFormula(written) };
    this.textContent = this.title = written;
    this.classList.toggle("display", this.display);
  }

  get display() {
    return this.#item.display;
  }

  take(fresh) {
    return fresh.title === this.title;
  }

  async connectedCallback() {
    const tree = await render(this.#item);
    if (tree && !this.firstElementChild) this.replaceChildren(build(tree));
  }
}

customElements.define("tex-formula", Formula);
