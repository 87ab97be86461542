// Export and import.

import { fromJson, toJson, toMarkdown } from "./archive.js";
import { openConversation } from "./chat.js";
import { newId, title } from "./conversation.js";
import { byId, element } from "./dom.js";
import { setDrawer } from "./drawer.js";
import { readText } from "./files.js";
import { count, counted } from "./format.js";
import { notify } from "./notices.js";
import { upToDate } from "./runs.js";
import { conversations, create } from "./store.js";

const MAX_BYTES = 256 * 2 ** 20;
const SAVING_MS = 60000; // that the browser gets to start the download

function download(name, ending, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  const stem =
    name
      .replace(/[^\p{L}\p{M}\p{N}]+/gu, " ")
      .trim()
      .slice(0, 60) || "conversation";
  element("a", { href, download: `${stem}.${ending}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), SAVING_MS);
  byId("export").close();
}

const downloadJson = (name, chosen) => download(name, "json", "application/json", toJson(chosen));

/** What a conversation says, whatever its id and whichever versions are shown. */
function substance({ title = "", messages }) {
  const files = (message) => (message.files ?? []).map(({ name, text }) => [name, text]);
  return JSON.stringify([title, messages.map((each) => [each.parent, each.content, each.reasoning, files(each)])]);
}

/** Nothing is overwritten: a conversation that differs from the one with its id is added beside it. */
async function importFile(file) {
  const json = await readText(file, MAX_BYTES);
  let read;
  try {
    read = fromJson(json);
  } catch (error) {
    throw new Error(`“${file.name}” cannot be used: ${error.message}.`);
  }
  const identity = (conversation) => `${conversation.updated} ${substance(conversation)}`;
  const known = new Set(Array.from(conversations.values(), identity));
  const fresh = read.filter((conversation) => !known.has(identity(conversation)));
  const ids = new Set(conversations.keys());
  for (const conversation of fresh) {
    if (ids.has(conversation.id)) conversation.id = newId();
    ids.add(conversation.id);
  }
  const others = fresh.length < read.length ? ` Already here: ${count(read.length - fresh.length)}.` : "";
  notify(`Imported ${counted(fresh.length, "conversation")}.${others}`, { fault: false });
  await Promise.all(fresh.map(create)); // after the notice, which a fault of the storage has to replace
}

export function setUpTransfer() {
  let open;
  byId("open-export").onclick = () => {
    open = byId("chat").hidden ? undefined : openConversation();
    byId("export-markdown").disabled = byId("export-json").disabled = !open;
    byId("export-all").disabled = !conversations.size;
    byId("export").showModal();
  };
  byId("export-markdown").onclick = () => download(title(open), "md", "text/markdown", toMarkdown(open));
  byId("export-json").onclick = () => downloadJson(title(open), [open]);
  byId("export-all").onclick = () => downloadJson("pyllama conversations", Array.from(conversations.keys(), upToDate));
  byId("import").onclick = () => byId("import-file").click();
  byId("import-file").onchange = ({ target }) => {
    const [file] = target.files;
    if (file) importFile(file).catch((error) => notify(`Nothing was imported. ${error.message}`));
    target.value = "";
    setDrawer(false);
  };
}
