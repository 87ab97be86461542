// Keeps conversations in IndexedDB, which has room for long ones, and keeps this browser's tabs in step.

const TABLE = "conversations";

/** By id. Events on `store`: "change" when the map has changed, and "fault" with a sentence as its detail. */
export const conversations = new Map();
export const store = new EventTarget();

const otherTabs = new BroadcastChannel("pyllama");
let database;

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

export function reportFault(error) {
  const detail = `This browser cannot store the page's data (${error.name}), so changes last only while it is open.`;
  store.dispatchEvent(new CustomEvent("fault", { detail }));
}

export async function load() {
  try {
    const opening = indexedDB.open("pyllama");
    opening.onupgradeneeded = () => opening.result.createObjectStore(TABLE, { keyPath: "id" });
    database = await settled(opening);
    const stored = await settled(database.transaction(TABLE).objectStore(TABLE).getAll());
    for (const conversation of stored) conversations.set(conversation.id, conversation);
  } catch (error) {
    reportFault(error);
  }
}

export const save = (conversation) => change(conversation.id, conversation);

export const remove = (id) => change(id, null);

function change(id, conversation) {
  apply(id, conversation);
  otherTabs.postMessage([id, conversation]);
  if (!database) return;
  const transaction = database.transaction(TABLE, "readwrite");
  transaction.onabort = () => reportFault(transaction.error);
  if (conversation) transaction.objectStore(TABLE).put(conversation);
  else transaction.objectStore(TABLE).delete(id);
  transaction.commit();
}

function apply(id, conversation) {
  if (conversation) conversations.set(id, conversation);
  else conversations.delete(id);
  store.dispatchEvent(new Event("change"));
}

otherTabs.onmessage = ({ data }) => apply(...data);
