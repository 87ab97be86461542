// The notice at the top that says how something went, until the user closes it.

import { byId, setText } from "./dom.js";

export function notify(text, { fault = true } = {}) {
  byId("notice").hidden = !text;
  byId("notice").classList.toggle("fault", fault);
  setText(byId("notice-text"), text);
}

export function reportFault(error) {
  notify(`This browser cannot store the page's data (${error.name}), so changes last only while it is open.`);
}
