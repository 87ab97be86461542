// Builds DOM nodes. Strings only ever become text nodes, so nothing that a model or a user writes is read as HTML.

const ICONS = {
  check: "M5 13l4 4L19 7",
  clip: "M19 11l-7 7a4.2 4.2 0 0 1-6-6l7-7a2.8 2.8 0 0 1 4 4l-7 7a1.4 1.4 0 0 1-2-2l6-6",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  left: "M14 6l-6 6 6 6",
  menu: "M4 6h16M4 12h16M4 18h16",
  plus: "M12 5v14M5 12h14",
  pulse: "M3 12h4l3-7 4 14 3-7h4",
  redo: "M20 4v5h-5M19.5 9A8 8 0 1 0 20 13",
  right: "M10 6l6 6-6 6",
  send: "M12 19V5M6 11l6-6 6 6",
  sliders: "M4 7h9M17 7h3M4 17h3M11 17h9M15 4v6M9 14v6",
  stop: "M7 7h10v10H7z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  upload: "M12 16V5M7 9l5-5 5 5M5 20h14",
};
const SVG = "http://www.w3.org/2000/svg";

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

export const byId = (id) => document.getElementById(id);

/** An element with these properties. Children may be nested in arrays; false, null and undefined are left out. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null) node.append(child);
  }
  return node;
}

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", ICONS[name]);
  return svg;
}

export function iconButton(name, label, onclick) {
  return Object.assign(button(icon(name), onclick, "quiet small"), { title: label, ariaLabel: label });
}

export const button = (label, onclick, className = "") =>
  element("button", { type: "button", className, onclick }, label);

export function copyButton(label, text) {
  const node = iconButton("copy", label, () => {
    // navigator.clipboard is missing on plain HTTP, which is how a server on another machine is usually reached.
    const holder = element("textarea", { className: "unseen", value: text(), readOnly: true });
    document.body.append(holder);
    holder.select();
    const copied = document.execCommand("copy");
    holder.remove();
    node.focus({ preventScroll: true });
    if (!copied) return;
    node.replaceChildren(icon("check"));
    setTimeout(() => node.replaceChildren(icon("copy")), 1500);
  });
  // A growing reply moves the button away between the press and the release.
  node.onpointerdown = ({ pointerId }) => node.setPointerCapture(pointerId);
  return node;
}

/** Makes `nodes` the children of `parent`. Those that stay are not touched, so they keep focus and selection. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Writes only a change, because a screen reader announces every write to a live region. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function fitToText(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

/** Whether a key press sends what was typed. A touch keyboard has no Shift+Enter, so its Enter makes a new line. */
export function isSendKey(event) {
  const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || isTouch());
  return event.key === "Enter" && !event.isComposing && sends;
}
