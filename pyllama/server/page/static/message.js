// Shows one message. `actions` has edit(message, text), regenerate(message) and choose(message, forwards).

import { isLoading } from "./connection.js";
import { copyButton, element, fitToText, iconButton, isSendKey, setText } from "./dom.js";
import { count, counted, duration, rate } from "./format.js";
import { Markdown } from "./markdown.js";

const ENDINGS = { stopped: "Stopped", length: "Cut off by the token limit or a full context" };

class MessageView {
  constructor(message, actions, label) {
    this.message = message;
    this.actions = actions;
    this.node = element("article", { className: message.role });
    this.node.setAttribute("aria-label", label);
    this.position = element("span");
    this.previous = iconButton("left", "Previous version", () => this.turn(-1));
    this.next = iconButton("right", "Next version", () => this.turn(1));
    this.pager = element("span", { className: "pager" }, this.previous, this.position, this.next);
    this.copy = copyButton("Copy message", () => this.message.content);
  }

  turn(step) {
    this.actions.choose(this.versions[this.versions.indexOf(this.message) + step], step > 0);
  }

  /** `run` is the reply that is being written in this conversation, if any. */
  show(message, versions, run) {
    Object.assign(this, { message, versions });
    const index = versions.indexOf(message);
    this.pager.hidden = versions.length < 2;
    setText(this.position, `${index + 1}/${versions.length}`);
    this.previous.disabled = Boolean(run) || index === 0;
    this.next.disabled = Boolean(run) || index === versions.length - 1;
  }
}

export class UserView extends MessageView {
  constructor(message, actions) {
    super(message, actions, "You");
    this.edit = iconButton("edit", "Edit", () => this.openEditor());
    this.parts = [
      element("p", { className: "bubble", dir: "auto" }, message.content),
      element("footer", {}, this.pager, this.copy, this.edit),
    ];
    this.node.append(...this.parts);
  }

  show(message, versions, run) {
    super.show(message, versions, run);
    this.edit.disabled = Boolean(run);
    if (this.submit) this.submit.disabled = Boolean(run);
  }

  openEditor() {
    const field = element("textarea", { value: this.message.content, dir: "auto", oninput: () => fitToText(field) });
    field.setAttribute("aria-label", "Edited message");
    const close = () => {
      this.node.replaceChildren(...this.parts);
      this.edit.focus();
    };
    const send = () => field.value.trim() && this.actions.edit(this.message, field.value);
    const cancel = element("button", { onclick: close }, "Cancel");
    this.submit = element("button", { className: "primary", onclick: send }, "Send");
    field.onkeydown = (event) => {
      if (event.key === "Escape") close();
      else if (isSendKey(event)) this.submit.click();
      else return;
      event.preventDefault();
    };
    this.node.replaceChildren(element("div", { className: "editor" }, field, element("div", {}, cancel, this.submit)));
    fitToText(field);
    field.focus();
  }
}

export class ReplyView extends MessageView {
  constructor(message, actions) {
    super(message, actions, "Model");
    const regenerate = () => actions.regenerate(this.message);
    this.thoughts = new Markdown();
    this.summary = element("summary");
    this.reasoning = element("details", { ontoggle: () => this.showThoughts() }, this.summary, this.thoughts.node);
    this.answer = new Markdown();
    this.bar = element("progress");
    this.bar.setAttribute("aria-label", "Reading the prompt");
    this.stage = element("span");
    this.waiting = element("p", { className: "waiting" }, this.bar, this.stage);
    this.cause = element("span");
    this.retry = element("button", { onclick: regenerate }, "Try again");
    this.fault = element("p", { className: "notice fault" }, this.cause, this.retry);
    this.regenerate = iconButton("redo", "Regenerate", regenerate);
    this.figures = element("span", { className: "figures" });
    this.footer = element("footer", {}, this.pager, this.copy, this.regenerate, this.figures);
    this.node.append(this.reasoning, this.answer.node, this.waiting, this.fault, this.footer);
  }

  show(message, versions, run) {
    super.show(message, versions, run);
    const live = run?.reply === message;
    const empty = !message.content && !message.reasoning;
    const thinking = live && !message.content;
    this.node.setAttribute("aria-busy", live);
    this.reasoning.hidden = !message.reasoning.trim();
    this.summary.className = thinking ? "live" : "";
    setText(this.summary, `${thinking ? "Thinking" : "Thought"} for ${duration(message.thinkingSeconds ?? 0)}`);
    this.showThoughts();
    this.answer.show(message.content);
    this.waiting.hidden = !(live && empty);
    if (live && empty) this.showProgress(run.progress);
    this.fault.hidden = !message.error;
    setText(this.cause, message.error ?? "");
    this.footer.hidden = empty && (live || (Boolean(message.error) && versions.length < 2));
    this.regenerate.disabled = this.retry.disabled = Boolean(run);
    const ending = !live && !message.error && ENDINGS[message.finish];
    setText(this.figures, [ending, ...figures(message.timings)].filter(Boolean).join(" · "));
  }

  /** Reasoning can be far longer than the answer, so it is laid out only while it is unfolded. */
  showThoughts() {
    if (this.reasoning.open) this.thoughts.show(this.message.reasoning);
  }

  showProgress(progress) {
    this.bar.hidden = !progress;
    if (!progress)
      return setText(this.stage, isLoading() ? "Waiting for the model to load…" : "Waiting for the server…");
    const { total, cache, processed, time_ms } = progress;
    const speed = time_ms && (1000 * (processed - cache)) / time_ms;
    const parts = [
      `Reading the prompt: ${count(processed)} of ${counted(total, "token")}`,
      cache && `${count(cache)} cached`,
      speed && rate(speed),
      speed && processed < total && `${duration((total - processed) / speed)} left`,
    ];
    this.bar.value = processed / total;
    setText(this.stage, parts.filter(Boolean).join(" · "));
  }
}

function figures(timings) {
  if (!timings?.predicted_n) return [];
  const { predicted_n, predicted_per_second, cache_n, prompt_n, prompt_per_second } = timings;
  const at = (speed) => (speed ? ` at ${rate(speed)}` : "");
  return [
    counted(predicted_n, "token") + at(predicted_per_second),
    `prompt: ${count(cache_n)} cached, ${count(prompt_n)} read${at(prompt_per_second)}`,
  ];
}
