// The status view: throughput, requests, the KV cache, memory, and where the weights and the threads are.

import { get } from "./api.js";
import { byId, element, setChildren } from "./dom.js";
import { bytes, count, counted, duration, percent, rate } from "./format.js";
import { sleep } from "./timing.js";

const REFRESH_MS = 1000;
const NONE = "–";

let visits = 0;

export async function watchStatus(shown) {
  const mine = ++visits;
  while (shown && mine === visits) {
    if (!document.hidden) await get("page/status").then(show, fail);
    await sleep(REFRESH_MS);
  }
}

/** The notice at the top says why. */
function fail() {
  byId("status").replaceChildren();
}

function show(status) {
  const before = byId("status").children;
  const cards = [summary, requests, cache, nodes, memory].map((build) => build(status));
  // A card that is left alone keeps its selection and its sideways scroll.
  const kept = cards.map((card, i) => (card.isEqualNode(before[i] ?? null) ? before[i] : card));
  setChildren(byId("status"), kept);
}

function card(title, note, ...content) {
  const header = element("header", {}, element("h2", {}, title), element("p", {}, note));
  return element("div", { className: "card" }, header, content);
}

function table(head, rows) {
  const row = (tag, cells) =>
    element("tr", {}, ...cells.map((cell, i) => element(tag, { className: i ? "right" : "" }, cell)));
  const body = rows.map((cells) => row("td", cells));
  const whole = element("table", {}, element("thead", {}, row("th", head)), element("tbody", {}, body));
  return element("div", { className: "wide" }, whole);
}

function tiles(figures) {
  const tile = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", {}, Object.entries(figures).map(tile));
}

function summary({ model, totals }) {
  const speed = (tokens, seconds) => (tokens && seconds ? rate(tokens / seconds) : NONE);
  const asked = totals.cached_tokens + totals.prompt_tokens;
  const figures = tiles({
    Prompts: speed(totals.prompt_tokens, totals.prompt_seconds),
    Replies: speed(totals.generated_tokens - totals.first_tokens, totals.generated_seconds),
    "Read from cache": asked ? percent(totals.cached_tokens / asked) : NONE,
    "Tokens written": count(totals.generated_tokens),
  });
  const parameters = model.parameters.toLocaleString("en", { notation: "compact" });
  return card("Since the start", `${parameters} parameters, ${bytes(model.bytes)}`, figures);
}

function reading({ prompt_tokens, computed_tokens }, totals) {
  const seconds = ((prompt_tokens - computed_tokens) * totals.prompt_seconds) / totals.prompt_tokens;
  const left = totals.prompt_tokens && seconds > 0 ? `, ${duration(seconds)} left` : "";
  return `Reading ${percent(computed_tokens / prompt_tokens)}${left}`;
}

function requests({ running, busy, slots, waiting, totals }) {
  const rows = (running ?? []).map((request) => [
    request.slot,
    request.generated_tokens ? "Writing" : reading(request, totals),
    count(request.prompt_tokens),
    count(request.cached_tokens),
    count(request.generated_tokens) + (request.max_tokens === null ? "" : ` of ${count(request.max_tokens)}`),
  ]);
  const note = `${busy} of ${counted(slots, "slot")} busy, ${count(waiting)} waiting`;
  return card("Requests", note, rows.length > 0 && table(["Slot", "State", "Prompt", "Cached", "Written"], rows));
}

function gauge(name, used, limit) {
  return element(
    "label",
    { className: "gauge" },
    element("span", {}, name),
    element("span", {}, limit ? `${bytes(used)} of ${bytes(limit)}` : "Off"),
    element("progress", { value: limit ? used / limit : 0 }),
  );
}

function memory({ memory: { resident, limit, total, available } }) {
  return card(
    "Memory",
    `${bytes(total)} in all`,
    gauge("This server", resident, Math.min(limit ?? total, total)),
    gauge("The whole machine", total - available, total),
  );
}

function cache({ kv, model, totals }) {
  return card(
    "KV cache",
    `Context of ${counted(model.context, "token")}`,
    gauge("Running requests", kv.running_bytes, kv.running_limit),
    gauge("Kept for reuse", kv.cache_bytes, kv.cache_limit),
    gauge("On disk", kv.disk_bytes, kv.disk_limit),
    tiles({
      "Tokens from memory": count(totals.memory_tokens),
      "Tokens from disk": count(totals.disk_tokens),
      "Tokens read ahead": count(totals.read_ahead_tokens),
    }),
  );
}

function nodes({ placement }) {
  const share = (fraction) => (fraction === null ? NONE : percent(fraction));
  const rows = placement.nodes.map((node) => [
    node.id,
    node.threads,
    node.threads_batch,
    bytes(node.weight_bytes),
    share(node.local),
    share(node.huge),
  ]);
  const notes = [
    `${placement.kernels} kernels`,
    placement.pinned ? "threads pinned" : "threads not pinned",
    placement.file_backed_bytes && `${bytes(placement.file_backed_bytes)} of experts left in their files`,
  ];
  const head = ["Node", "Reply threads", "Prompt threads", "Weights", "On the node", "In huge pages"];
  return card("NUMA nodes", notes.filter(Boolean).join(", "), table(head, rows));
}
