// Files kept in the browser for a day, so that they outlive a page load. sessionStorage is too small for them.

const KEEP_MS = 24 * 60 * 60 * 1000;

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open("playground");
  request.onupgradeneeded = () => request.result.createObjectStore("files").createIndex("kept", "kept");
  return result(request);
}

const database = open();
const store = async () => (await database).transaction("files", "readwrite").objectStore("files");

/** A browser may refuse to store it. The file can then be sent all the same, until the next page load. */
export async function keepFile(label, file) {
  try {
    await result((await store()).put({ ...file, kept: Date.now() }, label));
  } catch (error) {
    console.warn(`${label} was not kept: ${error}`);
  }
}

/** Those of the files that are still here, by label. Old ones are deleted first. */
export async function keptFiles(labels) {
  const found = new Map();
  try {
    const files = await store();
    const old = await result(files.index("kept").getAllKeys(IDBKeyRange.upperBound(Date.now() - KEEP_MS)));
    for (const label of old) files.delete(label);
    for (const label of new Set(labels)) {
      const file = await result(files.get(label));
      if (file) found.set(label, file);
    }
  } catch (error) {
    console.warn(`No files were brought back: ${error}`);
  }
  return found;
}
