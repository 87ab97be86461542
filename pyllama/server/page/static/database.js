// A table of IndexedDB, with promises.

export const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/** A function that runs `work(table)` as one transaction, and gives its result once that is stored. */
export function openTable(database, name, options) {
  let opened;
  return async (mode, work) => {
    if (!opened) {
      const opening = indexedDB.open(database);
      opening.onupgradeneeded = () => opening.result.createObjectStore(name, options);
      opened = settled(opening);
    }
    const transaction = (await opened).transaction(name, mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const [result] = await Promise.all([work(transaction.objectStore(name)), ended]);
    return result;
  };
}
