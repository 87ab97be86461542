// Shows a message of the user's, or the editor for it while that has a draft.

import { ask, isBusy } from "./actions.js";
import { changed } from "./changes.js";
import { button, byId, element, fitToText, iconButton, setChildren } from "./dom.js";
import { draftOf, keepDraft } from "./drafts.js";
import { Editor } from "./editor.js";
import { fileView } from "./files.js";
import { counted } from "./format.js";
import { MessageView } from "./message.js";

// A message past either is folded.
const MAX_LINES = 16;
const MAX_CHARACTERS = 2000;

const slotOf = (id, { place }) => `${id}/${place}`;

export function editQuestion(id, question) {
  const slot = slotOf(id, question);
  if (!draftOf(slot)) keepDraft(slot, { text: question.content, files: question.files ?? [] });
  changed();
  const node = byId(`message-${question.place}`);
  node.querySelector("textarea").focus();
  node.scrollIntoView({ block: "nearest" });
}

function bubble(text) {
  const head = text.slice(0, MAX_CHARACTERS).split("\n", MAX_LINES).join("\n");
  const folds = head.length < text.trimEnd().length;
  const node = element("p", { className: "bubble", dir: "auto" });
  const show = (whole) => {
    node.textContent = whole
      ? text
      : `${head
          .slice(0, MAX_CHARACTERS / 4)
          .split("\n", MAX_LINES / 4)
          .join("\n")}…`;
    toggle.textContent = whole ? "Show less" : `Show all ${counted(text.length, "character")}`;
    toggle.ariaExpanded = whole;
  };
  const toggle = button("", () => show(toggle.ariaExpanded === "false"), "quiet fold");
  show(!folds);
  return folds ? [node, toggle] : [node];
}

export class QuestionView extends MessageView {
  constructor(id, message) {
    super(id, message, "You");
    const { content, files = [] } = message;
    this.slot = slotOf(id, message);
    this.edit = iconButton("edit", "Edit", () => editQuestion(id, this.message));
    this.note = element("span", { className: "note" }, "Left out of later prompts");
    const rows = files.map((file) => fileView(file));
    this.parts = [
      ...(files.length ? [element("ul", { className: "files" }, rows)] : []),
      ...(content ? bubble(content) : []),
      element("footer", {}, this.note, this.pager, this.copy, this.edit),
    ];
  }

  show(message, state) {
    super.show(message, state);
    this.note.hidden = !state.leftOut;
    if (!draftOf(this.slot)) return setChildren(this.node, this.parts);
    if (!this.editor) this.buildEditor();
    setChildren(this.node, [this.box]);
    this.editor.show(this.slot);
    this.submit.disabled = isBusy(this.id);
  }

  buildEditor() {
    const field = element("textarea", { rows: 1, dir: "auto", ariaLabel: "Edited message" });
    const close = () => {
      keepDraft(this.slot, null);
      changed();
      this.edit.focus();
    };
    const send = () => {
      if (this.editor.isBlank || isBusy(this.id)) return;
      ask(this.id, this.editor.draft, this.message.parent);
      close();
    };
    field.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.preventDefault();
      close();
    };
    this.submit = button("Send", send, "primary");
    this.box = element("div", { className: "editor" }, field, element("div", {}, button("Cancel", close), this.submit));
    this.editor = new Editor(this.box, send);
    requestAnimationFrame(() => fitToText(field)); // it has no size before it is on the page
  }
}
