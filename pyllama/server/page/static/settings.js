// The settings and their dialog. Only what the user has filled in is sent, so the server's own defaults hold.

import { byId, element } from "./dom.js";
import { recall, remember } from "./remembered.js";

const SAMPLING = {
  temperature: { label: "Temperature", min: 0 },
  top_k: { label: "Top-k", min: 0, step: 1 },
  top_p: { label: "Top-p", min: 0, max: 1 },
  min_p: { label: "Min-p", min: 0, max: 1 },
  repeat_penalty: { label: "Repeat penalty", min: 0 },
  presence_penalty: { label: "Presence penalty" },
  dry_multiplier: { label: "DRY multiplier", min: 0 },
  max_tokens: { label: "Max tokens", min: 1, step: 1 },
  seed: { label: "Seed", min: 0, step: 1 },
};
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

function fill() {
  for (const field of form.elements) if (field.name) field.value = values[field.name] ?? "";
}

export function setUpSettings(onClose) {
  const fields = Object.entries(SAMPLING).map(([name, { label, ...limits }]) =>
    element("label", {}, label, element("input", { name, type: "number", step: "any", ...limits })),
  );
  byId("sampling").append(element("div", { className: "fields" }, fields));
  form.oninput = ({ target }) => target.validity.valid && change(target.name, target.value);
  dialog.onclose = onClose;
  byId("open-settings").onclick = () => {
    fill();
    dialog.showModal();
  };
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
