// A box to write a message in, with its files. It shows a draft, and keeps every change in it.

import { changed } from "./changes.js";
import { element, fitToText, iconButton, isSendKey } from "./dom.js";
import { draftOf, extendDraft, keepDraft, NO_DRAFT } from "./drafts.js";
import { fileView, MAX_FILES, pastedFile, readText } from "./files.js";
import { notify } from "./notices.js";

const LONG_PASTE = 4000; // characters, from which a paste is folded like a file

export class Editor {
  #slot = "";
  #shownFiles;
  #files = element("ul", { className: "files" });

  /** Takes over `node`, which has a textarea. `send` is called for the key that sends. */
  constructor(node, send) {
    const field = (this.field = node.querySelector("textarea"));
    const picker = element("input", { type: "file", multiple: true, hidden: true });
    picker.onchange = () => {
      this.attach([...picker.files]);
      picker.value = "";
    };
    const attach = iconButton("clip", "Attach text files", () => picker.click());
    node.prepend(this.#files, picker, attach);
    node.ondrop = (event) => this.drop(event);
    field.oninput = () => {
      fitToText(field);
      keepDraft(this.#slot, { ...this.draft, text: field.value });
    };
    field.onpaste = (event) => this.#paste(event);
    field.addEventListener("keydown", (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      send();
    });
  }

  get draft() {
    return draftOf(this.#slot) ?? NO_DRAFT;
  }

  get isBlank() {
    return !this.draft.text.trim() && !this.draft.files.length;
  }

  show(slot) {
    this.#slot = slot;
    const { text, files } = this.draft;
    if (this.field.value !== text) {
      this.field.value = text;
      fitToText(this.field);
    }
    if (files !== this.#shownFiles) this.#files.replaceChildren(...files.map((file) => this.#fileRow(file)));
    this.#shownFiles = files;
  }

  #fileRow(file) {
    const remove = () => {
      keepDraft(this.#slot, { ...this.draft, files: this.draft.files.filter((other) => other !== file) });
      changed();
      this.field.focus();
    };
    const unfold = () => {
      extendDraft(this.#slot, { text: file.text });
      remove();
    };
    const edit = file.pasted && iconButton("edit", "Move into the message", unfold);
    return fileView(file, edit, iconButton("close", `Remove ${file.name}`, remove));
  }

  /** A file that is refused does not keep the others out. */
  async attach(chosen) {
    const [slot, problems] = [this.#slot, []];
    for (const file of chosen) {
      try {
        const text = await readText(file);
        if (draftOf(slot)?.files.length >= MAX_FILES)
          throw new Error(`“${file.name}” is past the ${MAX_FILES} files of a message.`);
        extendDraft(slot, { files: [{ name: file.name, text }] });
      } catch (error) {
        problems.push(error.message);
      }
    }
    notify(
      problems.length
        ? `Not attached: ${problems.slice(0, 5).join(" ")}${problems.length > 5 ? " And more." : ""}`
        : "",
    );
  }

  drop(event) {
    if (event.defaultPrevented || !event.dataTransfer.files.length) return;
    event.preventDefault();
    this.attach([...event.dataTransfer.files]);
  }

  /** Office programs copy a picture of the text along with it, so text goes before a picture. */
  #paste(event) {
    const text = event.clipboardData.getData("text/plain");
    const files = [...event.clipboardData.files].filter(({ type }) => !(text && type.startsWith("image/")));
    const replaces = this.field.selectionStart < this.field.selectionEnd;
    if (files.length) this.attach(files);
    else if (text.length < LONG_PASTE || replaces || this.draft.files.length >= MAX_FILES) return;
    else extendDraft(this.#slot, { files: [pastedFile(text)] });
    event.preventDefault();
  }
}
