// Whether the server can answer, and the notice that says why not: loading, out of reach, stalled, or in want of a key.

import { get } from "./api.js";
import { changed } from "./changes.js";
import { byId, setText } from "./dom.js";
import { focusHome } from "./focus.js";
import { percent } from "./format.js";
import { apiKey, change, showDefaults } from "./settings.js";

const WATCH_MS = 3000;
const RETRY_MS = 1000;

/** `state` is "ready", "loading", "locked" or "down". The rest is as last heard; `started` is in seconds. */
export const server = { state: "", name: "", context: Infinity, started: 0 };

let latest;
let timer;

export const mustWait = () => ["loading", "locked"].includes(server.state);

/** Asks how the server is, and goes on asking. It ends when `server` is up to date. */
export function check() {
  clearTimeout(timer);
  const mine = ask().then((outcome) => (mine === latest ? take(outcome) : latest));
  return (latest = mine);
}

async function ask() {
  const outcome = {};
  try {
    outcome.props = await get("props");
    const [models] = await Promise.all([get("v1/models"), get("health")]);
    outcome.started = models.data[0].created;
  } catch (error) {
    outcome.error = error;
  }
  return outcome;
}

function take({ props, started = 0, error }) {
  const before = { ...server };
  const { code, progress } = error?.details ?? {};
  server.state = !error ? "ready" : code === 401 ? "locked" : progress === undefined ? "down" : "loading";
  server.started = Math.max(server.started, started); // a cluster's replicas each have their own
  if (props) {
    Object.assign(server, { name: props.model_alias, context: props.default_generation_settings.n_ctx });
    showDefaults(props.default_generation_settings.params);
  }
  setText(byId("model"), props ? server.name : "pyllama");
  document.title = props ? `${server.name} · pyllama` : "pyllama";
  showNotice(error, progress);
  if (JSON.stringify(before) !== JSON.stringify(server)) changed();
  if (server.state === "locked" && before.state !== "locked") focusHome();
  // A key that was refused is not tried again and again, and a tab that nobody sees leaves a sound server alone.
  if (server.state === "ready") timer = setTimeout(() => document.hidden || check(), WATCH_MS);
  else if (server.state !== "locked") timer = setTimeout(check, RETRY_MS);
}

function showNotice(error, progress = 0) {
  const texts = {
    locked: apiKey() ? "The server does not accept this API key." : "This server needs an API key.",
    loading: `Loading the model: ${percent(progress)}`,
  };
  byId("connection").hidden = !error;
  byId("connection").classList.toggle("fault", server.state === "down");
  setText(byId("connection-text"), texts[server.state] ?? error?.message ?? "");
  Object.assign(byId("connection-progress"), { hidden: server.state !== "loading", value: progress });
  byId("key-form").hidden = server.state !== "locked";
  byId("composer").inert = server.state === "locked"; // so that a key cannot become a message
}

export function setUpConnection() {
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    change("key", event.target.elements.key.value);
    event.target.reset();
    check();
  };
  document.addEventListener("visibilitychange", () => document.hidden || check());
  check();
}
