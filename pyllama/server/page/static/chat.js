// The open conversation: its messages, the box to type in, and what the buttons do.

import { add, branch, choose, newConversation, versions } from "./conversation.js";
import { byId, fitToText, isSendKey, setChildren } from "./dom.js";
import { ReplyView, UserView } from "./message.js";
import { recall, remember } from "./remembered.js";
import { running, write } from "./replies.js";
import { conversations, save } from "./store.js";

const NEAR_END = 8; // pixels

const draft = byId("draft");
const scroller = byId("scroller");
let openId = ""; // empty for a new chat
let views = new Map(); // by the place of the message
let frame = 0;
let follows = true; // the view stays at the end, until the reader scrolls up

const current = () => conversations.get(openId);
const draftName = (id) => `draft ${id}`;

export function openChat(id) {
  if (id !== openId) views = new Map();
  openId = id;
  draft.value = recall(draftName(id), "");
  fitToText(draft);
  showChat({ toEnd: true });
  focusDraft();
}

export function forgetDraft(id) {
  remember(draftName(id), "");
}

export function showChat({ toEnd = false } = {}) {
  const conversation = current();
  const run = running.get(openId);
  const messages = conversation ? branch(conversation) : [];
  views = new Map(messages.map((message) => [message.place, views.get(message.place) ?? newView(message)]));
  for (const message of messages) views.get(message.place).show(message, versions(conversation, message), run);
  const nodes = Array.from(views.values(), (view) => view.node);
  setChildren(byId("messages"), nodes);
  byId("welcome").hidden = messages.length > 0;
  byId("send").hidden = Boolean(run);
  byId("stop").hidden = !run;
  follows ||= toEnd;
  follow();
}

function follow() {
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

/** Tokens can come faster than the screen is drawn. */
function showSoon() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    showChat();
  });
}

/** Not on a touch screen, where the keyboard would cover the reply. */
function focusDraft() {
  if (!matchMedia("(pointer: coarse)").matches) draft.focus();
}

const newView = (message) => new (message.role === "user" ? UserView : ReplyView)(message, actions);

const actions = {
  edit(message, text) {
    add(current(), "user", text, message.parent);
    answer(current());
  },

  regenerate(message) {
    const conversation = current();
    conversation.leaf = message.parent;
    // A reply that never began is not worth keeping as a version.
    const unused = !message.content && !message.reasoning && message === conversation.messages.at(-1);
    if (unused) conversation.messages.pop();
    answer(conversation);
  },

  choose(message, forwards) {
    choose(current(), message);
    save(current());
    const { previous, next } = views.get(message.place);
    (previous.disabled || (forwards && !next.disabled) ? next : previous).focus();
  },
};

async function answer(conversation) {
  const reply = add(conversation, "assistant", "");
  const written = write(conversation, reply, showSoon);
  byId("announcer").textContent = "";
  showChat({ toEnd: true });
  focusDraft();
  await written;
  byId("announcer").textContent = reply.error ?? "The reply has ended.";
}

function send() {
  if (running.has(openId) || !draft.value.trim()) return;
  const conversation = current() ?? newConversation();
  add(conversation, "user", draft.value);
  remember(draftName(openId), "");
  draft.value = "";
  fitToText(draft);
  openId = conversation.id;
  history.replaceState(null, "", `#chat/${openId}`);
  answer(conversation);
}

function stop() {
  running.get(openId)?.stop();
  focusDraft();
}

export function setUpChat() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  byId("stop").onclick = stop;
  let top = 0;
  scroller.onscroll = () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
    follows = atEnd || (follows && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  };
  new ResizeObserver(follow).observe(scroller);
  draft.oninput = () => {
    fitToText(draft);
    remember(draftName(openId), draft.value);
  };
  draft.onkeydown = (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    send();
  };
  addEventListener("keydown", (event) => {
    const meantElsewhere = event.defaultPrevented || event.isComposing || byId("settings").open;
    if (event.key === "Escape" && !meantElsewhere && !byId("chat").hidden) stop();
  });
}
