// Whether the server can answer, and the notice that says why not: loading, out of reach, or in want of a key.

import { get } from "./api.js";
import { byId, setText } from "./dom.js";
import { percent } from "./format.js";
import { apiKey, change, showDefaults } from "./settings.js";

const RETRY_MS = 1000;

let checks = 0;
let timer;
let loading = false;

export const isLoading = () => loading;

/** Asks for the server's properties, and goes on asking until it has them or needs a key. */
export async function check() {
  clearTimeout(timer);
  const mine = ++checks;
  const [props, error] = await get("props").then(
    (props) => [props, null],
    (error) => [null, error],
  );
  if (mine !== checks) return;
  const { code, progress } = error?.details ?? {};
  loading = progress !== undefined;
  byId("connection").hidden = !error;
  byId("connection").classList.toggle("fault", !loading && code !== 401);
  byId("connection-progress").hidden = !loading;
  byId("key-form").hidden = code !== 401;
  if (props) {
    byId("model").textContent = props.model_alias;
    document.title = `${props.model_alias} · pyllama`;
    showDefaults(props.default_generation_settings.params);
  } else if (code === 401) {
    say(apiKey() ? "The server does not accept this API key." : "This server needs an API key.");
  } else {
    say(loading ? `Loading the model: ${percent(progress)}` : error.message);
    byId("connection-progress").value = progress ?? 0;
    timer = setTimeout(check, RETRY_MS);
  }
}

const say = (text) => setText(byId("connection-text"), text);

export function setUpConnection() {
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    change("key", event.target.elements.key.value);
    event.target.reset();
    check();
  };
  check();
}
