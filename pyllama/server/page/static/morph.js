// Changes nodes in place to match newly built ones, so that a selection, a scroll position or a press outlasts it.

import { setChildren } from "./dom.js";

/** The node to show: `old` if it could be made to match, else `fresh`. An element with `take` knows how by itself. */
export function morph(old, fresh) {
  if (old?.nodeName !== fresh.nodeName) return fresh;
  if (old.take) return old.take(fresh) ? old : fresh;
  if (old instanceof Text) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return old;
  }
  if (!old.cloneNode().isEqualNode(fresh.cloneNode())) return fresh;
  morphChildren(old, [...fresh.childNodes]);
  return old;
}

export function morphChildren(parent, nodes) {
  const old = [...parent.childNodes];
  const wanted = nodes.map((node, i) => morph(old[i], node));
  setChildren(parent, wanted);
}
