// The list of conversations, which on a narrow screen is a drawer.

import { forgetDraft } from "./chat.js";
import { title } from "./conversation.js";
import { byId, element, iconButton, setChildren, setText } from "./dom.js";
import { conversations, remove } from "./store.js";

let rows = new Map(); // by conversation id

export function showSidebar() {
  const latestFirst = [...conversations.values()].sort((a, b) => b.updated - a.updated);
  rows = new Map(latestFirst.map(({ id }) => [id, rows.get(id) ?? newRow(id)]));
  for (const conversation of latestFirst) setText(rows.get(conversation.id).firstChild, title(conversation));
  setChildren(byId("conversations"), [...rows.values()]);
  for (const link of byId("sidebar").querySelectorAll("a")) {
    link.setAttribute("aria-current", link.hash && link.hash === location.hash ? "page" : "false");
  }
}

function newRow(id) {
  const link = element("a", { href: `#chat/${id}`, dir: "auto" });
  const discard = iconButton("trash", "Delete conversation", () => {
    if (!confirm(`Delete “${link.textContent}”?`)) return;
    forgetDraft(id);
    remove(id);
    if (location.hash === link.hash) location.replace("#");
    byId("new-chat").focus();
  });
  return element("li", {}, link, discard);
}

const isOpen = () => document.body.classList.contains("drawer-open");

function setDrawer(open) {
  if (open === isOpen()) return;
  document.body.classList.toggle("drawer-open", open);
  byId("menu").setAttribute("aria-expanded", open);
  byId(open ? "new-chat" : "menu").focus();
}

export function setUpSidebar() {
  byId("menu").onclick = () => setDrawer(!isOpen());
  byId("scrim").onclick = () => setDrawer(false);
  byId("sidebar").onclick = ({ target }) => {
    if (target.closest("a")) setDrawer(false);
  };
  byId("sidebar").onkeydown = (event) => {
    if (event.key !== "Escape" || !isOpen()) return;
    event.preventDefault();
    setDrawer(false);
  };
}
