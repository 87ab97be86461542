// Starts the parts, and shows the view that the address names: #chat/ID, #status, or a new chat.

import { openChat, setUpChat, showChat } from "./chat.js";
import { check, setUpConnection } from "./connection.js";
import { byId, icon } from "./dom.js";
import { setUpSettings } from "./settings.js";
import { setUpSidebar, showSidebar } from "./sidebar.js";
import { watchStatus } from "./status.js";
import { load, store } from "./store.js";

function navigate() {
  const status = location.hash === "#status";
  byId("status").hidden = !status;
  byId("chat").hidden = status;
  watchStatus(status);
  if (!status) openChat(/^#chat\/(\w+)$/.exec(location.hash)?.[1] ?? "");
  showSidebar();
}

for (const node of document.querySelectorAll("[data-icon]")) node.prepend(icon(node.dataset.icon));
store.addEventListener("change", () => {
  showSidebar();
  showChat();
});
store.addEventListener("fault", ({ detail }) => {
  Object.assign(byId("storage-fault"), { textContent: detail, hidden: false });
});
setUpSettings(check);
setUpConnection();
setUpSidebar();
setUpChat();
await load();
addEventListener("hashchange", navigate);
navigate();
