// The settings and their dialog. Only what the user has filled in is sent, so the server's own defaults hold.

import { byId, element, isTouch } from "./dom.js";
import { notify } from "./notices.js";
import { recall, remember } from "./remembered.js";
import { readNumber, SAMPLING } from "./sampling.js";

const RANDOM_SEEDS = [-1, 2 ** 32 - 1];

const dialog = byId("settings");
const form = dialog.querySelector("form");
let values = recall("settings", {}); // the text of the form's fields, by name

export const apiKey = () => values.key?.trim() ?? "";

export function change(name, value) {
  values[name] = value;
  remember("settings", values);
  applyTheme();
}

export function chatRequest(turns) {
  const system = values.system?.trim() ? [{ role: "system", content: values.system }] : [];
  const request = { messages: [...system, ...turns] };
  for (const name in SAMPLING) if (values[name]) request[name] = Number(values[name]);
  if (values.reasoning) request.chat_template_kwargs = { enable_thinking: values.reasoning === "on" };
  return request;
}

/** Shows the server's defaults, from /props, in the empty fields. */
export function showDefaults(params) {
  const words = {
    max_tokens: params.n_predict >= 0 ? params.n_predict : "No limit",
    seed: RANDOM_SEEDS.includes(params.seed ?? -1) ? "Random" : params.seed,
  };
  for (const name in SAMPLING) form.elements[name].placeholder = words[name] ?? params[name] ?? "";
}

function applyTheme() {
  document.documentElement.style.colorScheme = values.theme ?? "";
}

export function openSettings() {
  fill();
  dialog.showModal();
  if (!isTouch()) form.elements.system.focus();
}

const fields = () => [...form.elements].filter((field) => field.name);

function fill() {
  for (const field of fields()) field.value = field.dataset.saved = values[field.name] ?? "";
  for (const name in SAMPLING) showProblem(form.elements[name], "");
}

function showProblem(field, problem) {
  field.ariaInvalid = Boolean(problem);
  byId(`${field.name}-problem`).textContent = problem;
}

/** Saves a field that the user has finished changing, or else gives what is wrong with it. */
function commit(field) {
  const isNumber = field.name in SAMPLING;
  const edited = field.value !== field.dataset.saved;
  const { value, problem = "" } = isNumber && edited ? readNumber(field.name, field.value) : { value: field.value };
  if (isNumber) showProblem(field, problem);
  if (edited && !problem) {
    field.dataset.saved = field.value;
    change(field.name, value);
  }
  return problem;
}

function numberField([name, { label, inputMode = "decimal" }]) {
  // An input of type number drops the characters that it does not expect, and so makes 7 of 0,7.
  const input = element("input", { name, inputMode, autocomplete: "off" });
  input.setAttribute("aria-describedby", `${name}-problem`);
  const problem = element("small", { id: `${name}-problem`, className: "problem", role: "alert" });
  return element("div", {}, element("label", {}, label, input), problem);
}

export function setUpSettings(onClose) {
  byId("sampling").append(element("div", { className: "fields" }, Object.entries(SAMPLING).map(numberField)));
  form.onchange = ({ target }) => commit(target);
  byId("sampling").oninput = ({ target }) => showProblem(target, "");
  form.elements.system.oninput = form.onchange; // it can be long, and any part of it is valid
  form.onsubmit = (event) => {
    const [refused] = fields().filter(commit);
    if (!refused) return;
    event.preventDefault();
    refused.focus();
  };
  dialog.onclose = () => {
    const problems = fields().map(commit).filter(Boolean);
    if (problems.length) notify(`Not saved: ${problems.join(" ")}`);
    onClose();
  };
  byId("open-settings").onclick = openSettings;
  byId("reset-sampling").onclick = () => {
    for (const name in SAMPLING) change(name, "");
    fill();
  };
  addEventListener("storage", () => {
    values = recall("settings", {});
    applyTheme();
  });
  applyTheme();
}
