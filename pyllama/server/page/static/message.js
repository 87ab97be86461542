// What the views of a question and of a reply have in common.

import { showVersion } from "./actions.js";
import { byId, copyButton, element, iconButton, setText } from "./dom.js";
import { fullText } from "./prompt.js";

export class MessageView {
  /** `id` is the conversation's. */
  constructor(id, message, label) {
    Object.assign(this, { id, message });
    this.node = element("article", { id: `message-${message.place}`, className: message.role, ariaLabel: label });
    this.position = element("span");
    this.previous = iconButton("left", "Previous version", () => this.turn(-1));
    this.next = iconButton("right", "Next version", () => this.turn(1));
    this.pager = element("span", { className: "pager" }, this.previous, this.position, this.next);
    this.copy = copyButton("Copy message", () => fullText(this.message));
  }

  /** The focus goes to the same arrow of the other version, or at the end to the one that leads back. */
  async turn(step) {
    const version = this.versions[this.versions.indexOf(this.message) + step];
    await showVersion(this.id, version);
    const arrows = [...(byId(`message-${version.place}`)?.querySelectorAll(".pager button:enabled") ?? [])];
    arrows.at(step > 0 ? -1 : 0)?.focus();
  }

  /** A message that is `leftOut` is no longer sent to the model. */
  show(message, { versions, leftOut }) {
    Object.assign(this, { message, versions });
    const index = versions.indexOf(message);
    this.node.classList.toggle("left-out", leftOut);
    this.pager.hidden = versions.length < 2;
    setText(this.position, `${index + 1}/${versions.length}`);
    this.previous.disabled = index === 0;
    this.next.disabled = index === versions.length - 1;
  }
}
