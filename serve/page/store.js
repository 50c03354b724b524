// Records by key: in memory for reading, in IndexedDB for later, and the same in every tab.
//
// A write that the browser refuses stays pending and is tried again with the next, so a full or absent database loses
// nothing while the tab is open.

/** @typedef {[key: string, value: unknown]} Change The value `undefined` removes the record. */

const NAME = "qconv";
const RECORDS = "records";
const UNSAVED = "qconv-unsaved";
const WRITE_PAUSE_MS = 250;
/** Some browsers neither open the database nor fail to. */
const OPEN_TIME_MS = 5000;
/** A tab that comes back later than this must not undo what others have done since. */
const RELOAD_TIME_MS = 300_000;

/** @type {Map<string, unknown>} Removed keys stay, so that `load` does not bring their records back. */
const memory = new Map();
/** @type {Map<string, unknown>} */
const pending = new Map();
/** @type {((keys: string[]) => void)[]} */
const listeners = [];
const otherTabs = new BroadcastChannel(NAME);
let database = await open().catch(() => null);
let isWriting = false;
let hasNews = false;

/** @type {"full" | "absent" | null} Why changes are not being saved. */
export let trouble = database ? null : "absent";

/** @returns {Promise<IDBDatabase>} */
function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(NAME, 1);
    request.onupgradeneeded = () => request.result.createObjectStore(RECORDS);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
    setTimeout(reject, OPEN_TIME_MS);
  });
}

/**
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(records: IDBObjectStore) => T} work
 * @returns {Promise<T>}
 */
async function transact(mode, work) {
  database ??= await open();
  let transaction;
  try {
    transaction = database.transaction(RECORDS, mode);
  } catch {
    // The browser has closed the connection, as phones do to a tab in the background.
    database = await open();
    transaction = database.transaction(RECORDS, mode);
  }
  const result = work(transaction.objectStore(RECORDS));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/**
 * Reads the records whose keys start with `prefix` into memory.
 * @param {string} prefix
 */
export async function load(prefix) {
  if (!database) return;
  const range = IDBKeyRange.bound(prefix, `${prefix}\uffff`);
  try {
    const read = await transact("readonly", (records) => ({
      keys: records.getAllKeys(range),
      values: records.getAll(range),
    }));
    read.keys.result.map(String).forEach((key, index) => {
      if (!memory.has(key)) memory.set(key, read.values.result[index]);
    });
  } catch {
    setTrouble("absent");
  }
}

/** @param {string} key */
export const get = (key) => memory.get(key);

/**
 * In the order of their keys.
 * @param {string} prefix
 */
export function entries(prefix) {
  const found = [...memory].filter(([key, value]) => key.startsWith(prefix) && value !== undefined);
  return found.sort(([a], [b]) => (a < b ? -1 : 1));
}

/** @param {...Change} changes */
export function write(...changes) {
  for (const [key, value] of changes) pending.set(key, value);
  otherTabs.postMessage(changes);
  void flush();
  apply(changes);
}

/** @param {(keys: string[]) => void} listener Is called when this tab or another changes records, or `trouble`. */
export function subscribe(listener) {
  listeners.push(listener);
}

/** @param {Change[]} changes */
function apply(changes) {
  for (const [key, value] of changes) memory.set(key, value);
  for (const listener of listeners) listener(changes.map(([key]) => key));
}

/** @param {typeof trouble} found */
function setTrouble(found) {
  if (trouble === found) return;
  trouble = found;
  apply([]);
}

/** @param {Change[]} changes */
async function save(changes) {
  if (!changes.length) return;
  await transact("readwrite", (records) => {
    for (const [key, value] of changes) {
      if (value === undefined) records.delete(key);
      else records.put(value, key);
    }
  });
  for (const [key, value] of changes) if (pending.get(key) === value) pending.delete(key);
}

async function flush() {
  hasNews = true;
  if (isWriting || !database) return;
  isWriting = true;
  while (hasNews && pending.size) {
    hasNews = false;
    try {
      // In a full database, removals must not fail with the writes for which they make room.
      if (trouble) await save([...pending].filter(([, value]) => value === undefined));
      await save([...pending]);
      setTrouble(null);
    } catch (error) {
      setTrouble(error instanceof DOMException && error.name === "QuotaExceededError" ? "full" : "absent");
    }
    await new Promise((resolve) => setTimeout(resolve, WRITE_PAUSE_MS));
  }
  isWriting = false;
}

/**
 * For a tab that is closing or reloading. IndexedDB may not finish the write, so a reload also gets the changes through
 * sessionStorage, which is synchronous but small.
 */
export function leave() {
  save([...pending]).catch(() => {});
  const expires = Date.now() + RELOAD_TIME_MS;
  const changes = [...pending].map(([key, value]) => JSON.stringify({ key, value, expires }));
  try {
    // What does not fit is then images, not text.
    changes.sort((a, b) => a.length - b.length);
    changes.forEach((change, index) => sessionStorage.setItem(`${UNSAVED}-${index}`, change));
  } catch {
    // The database is the only chance for the rest.
  }
}

function takeUnsaved() {
  /** @type {Change[]} */
  const changes = [];
  try {
    for (const name of Object.keys(sessionStorage).filter((item) => item.startsWith(UNSAVED))) {
      const { key, value, expires } = JSON.parse(sessionStorage.getItem(name) ?? "");
      if (Date.now() < expires) changes.push([key, value]);
      sessionStorage.removeItem(name);
    }
  } catch {
    // The browser allows this site no storage at all, which `trouble` says.
  }
  return changes;
}

otherTabs.onmessage = (/** @type {MessageEvent<Change[]>} */ { data }) => {
  for (const [key] of data) pending.delete(key);
  apply(data);
};
write(...takeUnsaved());
