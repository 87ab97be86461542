// Keeps the end of the conversation in view, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_END = 8; // pixels

const scroller = byId("scroller");
let follows = true;
let top = 0;

export function follow({ again = false } = {}) {
  follows ||= again;
  if (!follows) return;
  scroller.scrollTop = scroller.scrollHeight;
  if (again) top = scroller.scrollTop;
}

export function setUpScrolling() {
  scroller.onscroll = () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
    follows = atEnd || (follows && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  };
  // What the reader unfolds is to stay where it is.
  scroller.addEventListener(
    "click",
    ({ target }) => {
      if (target.closest("details:not([open]) > summary, [aria-expanded=false]")) follows = false;
    },
    { capture: true },
  );
  const sizes = new ResizeObserver(() => follow());
  sizes.observe(scroller);
  sizes.observe(byId("messages"));
}
