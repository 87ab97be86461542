// Shows a message of the model's.

import { isBusy, regenerate } from "./actions.js";
import { server } from "./connection.js";
import { isEmpty } from "./conversation.js";
import { button, element, iconButton, setChildren, setText } from "./dom.js";
import { ending, OFFERS } from "./endings.js";
import { count, counted, duration, rate } from "./format.js";
import { Markdown } from "./markdown.js";
import { MessageView } from "./message.js";
import { describe } from "./progress.js";

const WAITS = { loading: "Waiting for the model to load…", locked: "Waiting for the API key…" };

export class ReplyView extends MessageView {
  constructor(id, message) {
    super(id, message, "Model");
    this.thoughts = new Markdown();
    this.summary = element("summary");
    this.reasoning = element("details", { ontoggle: () => this.showThoughts() }, this.summary, this.thoughts.node);
    this.answer = new Markdown();
    this.bar = element("progress", { ariaLabel: "Reading the prompt" });
    this.stage = element("span");
    this.waiting = element("p", { className: "waiting" }, this.bar, this.stage);
    this.cause = element("span");
    this.offers = {};
    this.ending = element("p", { className: "notice ending" });
    this.regenerate = iconButton("redo", "Regenerate", () => regenerate(id, this.message));
    this.figures = element("span", { className: "figures" });
    this.footer = element("footer", {}, this.pager, this.copy, this.regenerate, this.figures);
    this.node.append(this.reasoning, this.answer.node, this.waiting, this.ending, this.footer);
  }

  /** `state.run` is this reply's, while it is being written. */
  show(message, state) {
    super.show(message, state);
    const { run, versions } = state;
    const thinking = run && !message.content;
    this.node.ariaBusy = Boolean(run);
    this.reasoning.hidden = !message.reasoning.trim();
    this.summary.classList.toggle("live", Boolean(thinking));
    setText(this.summary, `${thinking ? "Thinking" : "Thought"} for ${duration(message.thinkingSeconds ?? 0)}`);
    this.showThoughts();
    this.answer.show(message.content);
    this.waiting.hidden = !run || Boolean(run.writing);
    if (!this.waiting.hidden) this.showProgress(run.progress);
    this.showEnding(run ? null : ending(message, state));
    this.footer.hidden = isEmpty(message) && Boolean(run || message.error) && versions.length < 2;
    this.regenerate.disabled = isBusy(this.id);
    setText(this.figures, figures(message.timings).join(" · "));
  }

  /** Reasoning can be far longer than the answer, so it is laid out only while it is unfolded. */
  showThoughts() {
    if (this.reasoning.open) this.thoughts.show(this.message.reasoning);
  }

  showProgress(progress) {
    Object.assign(this.bar, { hidden: !progress, value: progress ? progress.processed / progress.total : 0 });
    setText(this.stage, progress ? describe(progress) : (WAITS[server.state] ?? "Waiting for the server…"));
  }

  showEnding(shown) {
    const { text = "", title = "", fault = false, offers = [] } = shown ?? {};
    this.ending.hidden = !shown;
    this.ending.classList.toggle("fault", fault);
    setText(this.cause, text);
    this.cause.title = title;
    const buttons = offers.map(
      (label) => (this.offers[label] ??= button(label, () => OFFERS[label](this.id, this.message))),
    );
    for (const offer of buttons) offer.disabled = isBusy(this.id);
    setChildren(this.ending, [this.cause, ...buttons]);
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
