// The list of conversations, by day, and its search.

import { contains, title, TITLE_LENGTH } from "./conversation.js";
import { byId, element, iconButton, setChildren, setText } from "./dom.js";
import { forgetDrafts } from "./drafts.js";
import { day } from "./format.js";
import { runsIn } from "./runs.js";
import { conversations, remove, update } from "./store.js";

let rows = new Map(); // by conversation id
let matches = new WeakMap(); // whether a conversation has what is searched for

function isFound(conversation) {
  const words = byId("search").value.toLowerCase().match(/\S+/g);
  if (words && !matches.has(conversation)) matches.set(conversation, contains(conversation, words));
  return !words || matches.get(conversation);
}

export function showSidebar() {
  const latestFirst = [...conversations.values()].filter(isFound).sort((a, b) => b.updated - a.updated);
  rows = new Map(latestFirst.map(({ id }) => [id, rows.get(id) ?? new Row(id)]));
  const nodes = [];
  let heading;
  for (const conversation of latestFirst) {
    const row = rows.get(conversation.id);
    row.show(conversation);
    if (row.day.textContent !== heading) nodes.push(row.day);
    heading = row.day.textContent;
    nodes.push(row.node);
  }
  setChildren(byId("conversations"), nodes);
  byId("no-match").hidden = latestFirst.length > 0 || !byId("search").value.trim();
  for (const link of byId("sidebar").querySelectorAll("a")) {
    link.ariaCurrent = link.hash && link.hash === location.hash ? "page" : "false";
  }
}

class Row {
  constructor(id) {
    this.id = id;
    this.day = element("li", { className: "day" });
    this.link = element("a", { href: `#chat/${id}`, dir: "auto" });
    this.sign = element("span", { className: "running", role: "img", ariaLabel: "A reply is being written" });
    this.sign.title = this.sign.ariaLabel;
    const rename = iconButton("edit", "Rename conversation", () => this.rename());
    const discard = iconButton("trash", "Delete conversation", () => this.discard());
    this.parts = [this.link, this.sign, rename, discard];
    this.node = element("li", {}, this.parts);
  }

  show(conversation) {
    setText(this.day, day(conversation.updated));
    setText(this.link, title(conversation));
    if (this.updated !== conversation.updated) this.link.title = new Date(conversation.updated).toLocaleString();
    this.updated = conversation.updated;
    this.sign.hidden = !runsIn(this.id).length;
  }

  /** An empty name brings back the one that the first message gives. */
  rename() {
    const before = this.link.textContent.replace(/\s+/g, " ");
    const field = element("input", { value: before, maxLength: TITLE_LENGTH, ariaLabel: "Name", dir: "auto" });
    const close = (name) => {
      field.onblur = null;
      if (name !== before) update(this.id, (conversation) => (conversation.title = name.trim()));
      this.node.replaceChildren(...this.parts);
    };
    field.onblur = () => setTimeout(close, 0, field.value); // once the focus has got where it is going
    field.onkeydown = (event) => {
      if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
      event.preventDefault();
      close(event.key === "Enter" ? field.value : before);
      this.link.focus();
    };
    this.node.replaceChildren(field);
    field.focus();
    field.select();
  }

  async discard() {
    if (!confirm(`Delete “${this.link.textContent}”?`)) return;
    byId("new-chat").focus();
    await remove(this.id);
    forgetDrafts(this.id);
    if (location.hash === this.link.hash) location.replace("#");
  }
}

export function setUpSidebar() {
  byId("search").oninput = () => {
    matches = new WeakMap();
    showSidebar();
  };
}
