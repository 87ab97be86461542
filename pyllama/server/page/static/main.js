// Starts the parts, and shows the view that the address names: #chat/ID, #status, or a new chat.

import { on } from "./changes.js";
import { openChat, setUpChat, showChat } from "./chat.js";
import { check, setUpConnection } from "./connection.js";
import { byId, icon } from "./dom.js";
import { loadDrafts } from "./drafts.js";
import { setUpDrawer } from "./drawer.js";
import { focusHome, guardFocus } from "./focus.js";
import { notify } from "./notices.js";
import { rescueReplies } from "./runs.js";
import { setUpScrolling } from "./scrolling.js";
import { setUpSettings } from "./settings.js";
import { setUpSidebar, showSidebar } from "./sidebar.js";
import { watchStatus } from "./status.js";
import { load } from "./store.js";
import { soon } from "./timing.js";
import { setUpTransfer } from "./transfer.js";

function navigate() {
  const status = location.hash === "#status";
  byId("status").hidden = !status;
  byId("chat").hidden = status;
  watchStatus(status);
  if (!status) openChat(/^#chat\/(\w+)$/.exec(location.hash)?.[1] ?? "");
  showSidebar();
}

for (const node of document.querySelectorAll("[data-icon]")) node.prepend(icon(node.dataset.icon));
for (const node of document.querySelectorAll("dialog .close")) node.onclick = () => node.closest("dialog").close();
byId("close-notice").onclick = () => notify("");
byId("new-chat").onclick = () => location.hash || focusHome(); // there is nowhere to go from a new chat
setUpSettings(check);
setUpConnection();
setUpSidebar();
setUpDrawer();
setUpTransfer();
setUpScrolling();
setUpChat();
await load();
await rescueReplies();
await loadDrafts();
on("change", showChat);
on("change", soon(showSidebar));
on("growth", soon(showChat));
addEventListener("hashchange", navigate);
navigate();
guardFocus();
