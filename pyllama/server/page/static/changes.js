// Tells the views that there is something new to show: "change" for anything, and "growth" for more of a reply.

const changes = new EventTarget();

export const changed = (kind = "change") => changes.dispatchEvent(new Event(kind));

export const on = (kind, listener) => changes.addEventListener(kind, () => listener());
