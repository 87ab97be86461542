// On a narrow screen the sidebar is a drawer.

import { byId } from "./dom.js";

const isOpen = () => document.body.classList.contains("drawer-open");

export function setDrawer(open) {
  if (open === isOpen()) return;
  document.body.classList.toggle("drawer-open", open);
  byId("menu").ariaExpanded = open;
  byId(open ? "new-chat" : "menu").focus();
}

export function setUpDrawer() {
  byId("menu").onclick = () => setDrawer(!isOpen());
  byId("scrim").onclick = () => setDrawer(false);
  byId("sidebar").onclick = ({ target }) => {
    if (target.closest("a")) setDrawer(false);
  };
  byId("sidebar").onkeydown = (event) => {
    if (event.key !== "Escape" || event.defaultPrevented || !isOpen()) return;
    event.preventDefault();
    setDrawer(false);
  };
}
