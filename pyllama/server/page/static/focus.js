// Keeps the focus from falling to the page's body, from where a keyboard or a screen reader has to start all over.

import { byId, isTouch } from "./dom.js";

const canHold = (node) => node?.checkVisibility() && !node.disabled && !node.closest("[inert]");

/** Where typing is expected. Not the message box on a touch screen, where the keyboard would cover the reply. */
export function focusHome() {
  const dialog = document.querySelector("dialog[open]");
  const places = [dialog, byId("key"), !isTouch() && byId("draft"), byId("scroller"), byId("status")];
  places.filter(Boolean).find(canHold)?.focus({ preventScroll: true });
}

/** Whatever has the focus may be removed, moved, hidden or disabled. A click on plain text finds a tabindex. */
export function guardFocus() {
  let holder = document.activeElement;
  const hasFallen = () => document.activeElement === document.body;
  const recover = () =>
    holder !== document.body && canHold(holder) ? holder.focus({ preventScroll: true }) : focusHome();
  const look = () => {
    if (!canHold(holder)) focusHome();
    // The body also has it for a moment on its way from one field to the next.
    else if (hasFallen()) setTimeout(() => hasFallen() && document.hasFocus() && recover());
  };
  const attributeFilter = ["class", "disabled", "hidden", "inert", "open"];
  new MutationObserver(look).observe(document.body, { subtree: true, childList: true, attributeFilter });
  addEventListener("focusin", ({ target }) => (holder = target));
  addEventListener("resize", look);
  addEventListener("click", look);
  look();
}
