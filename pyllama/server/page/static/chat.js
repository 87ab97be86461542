// The open conversation: its messages, and the box to type in.

import { ask, includeAll, isBusy } from "./actions.js";
import { changed } from "./changes.js";
import { branch, versions } from "./conversation.js";
import { button, byId, element, fitToText, setChildren } from "./dom.js";
import { adoptDrafts, keepDraft } from "./drafts.js";
import { Editor } from "./editor.js";
import { focusHome } from "./focus.js";
import { skippedOf, wasRefused } from "./prompt.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";
import { runsIn, stop, upToDate } from "./runs.js";
import { follow } from "./scrolling.js";

const editor = new Editor(byId("composer"), send);
const cut = element(
  "p",
  { className: "notice cut" },
  element("span", {}, "The messages above are left out, to make room in the context."),
  button("Include them", () => includeAll(openId)),
);
let openId = ""; // empty for a new chat
let views = new Map(); // by the place of the message

export const openConversation = () => upToDate(openId);

export function openChat(id) {
  if (id !== openId) views = new Map();
  openId = id;
  showChat();
  fitToText(editor.field);
  follow({ again: true });
  focusHome();
  adoptDrafts(id);
}

export function showChat() {
  const conversation = openConversation();
  const messages = conversation ? branch(conversation) : [];
  const skipped = conversation ? skippedOf(conversation, messages) : 0;
  const newView = (message) => new (message.role === "user" ? QuestionView : ReplyView)(openId, message);
  const isNew = messages.length > 0 && !views.has(messages.at(-1).place);
  const runs = runsIn(openId);
  views = new Map(messages.map((message) => [message.place, views.get(message.place) ?? newView(message)]));
  for (const [i, message] of messages.entries()) {
    views.get(message.place).show(message, {
      versions: versions(conversation, message),
      run: runs.find(({ reply }) => reply === message),
      leftOut: i < skipped || wasRefused(messages[i + 1]),
      last: i === messages.length - 1,
      hasOldTurns: i - 1 > (i > skipped ? skipped : 0),
    });
  }
  const nodes = Array.from(views.values(), (view) => view.node);
  if (skipped) nodes.splice(skipped, 0, cut);
  setChildren(byId("messages"), nodes);
  byId("welcome").hidden = messages.length > 0;
  showComposer();
  follow({ again: isNew && isBusy(openId) && !messages.at(-1).content });
}

/** Stop has a place of its own, since in that of Send it would get the second click of a double click. */
function showComposer() {
  const busy = isBusy(openId);
  editor.show(openId);
  byId("send").ariaDisabled = busy;
  byId("stop").hidden = !runsIn(openId).length;
  byId("hint").hidden ||= !busy;
}

function send() {
  if (editor.isBlank) return;
  byId("hint").hidden = !isBusy(openId);
  if (isBusy(openId)) return;
  const { draft } = editor;
  keepDraft(openId, null);
  openId = ask(openId, draft);
  history.replaceState(null, "", `#chat/${openId}`);
  changed();
}

export function setUpChat() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
    focusHome();
  };
  byId("stop").onclick = () => stop(openId);
  addEventListener("keydown", (event) => {
    const meantElsewhere = event.defaultPrevented || event.isComposing || document.querySelector("dialog[open]");
    if (event.key === "Escape" && !meantElsewhere && !byId("chat").hidden) stop(openId);
  });
  // Anywhere on the page, since a browser would leave it to show the file.
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    editor.drop(event);
    if (event.defaultPrevented && byId("chat").hidden) location.hash = openId && `chat/${openId}`;
  });
}
