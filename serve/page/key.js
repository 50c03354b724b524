// The API key: where it is kept, and how it is sent.

const NAME = "qconv-key";

let key = "";
try {
  key = sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME) ?? "";
} catch {
  // Without storage, the key is asked for after each reload.
}

export const hasKey = () => key !== "";

/**
 * @param {string} given Empty to forget the key.
 * @param {boolean} isRemembered Beyond this tab.
 */
export function setKey(given, isRemembered) {
  key = given.replace(/\p{Cc}/gu, "").trim();
  try {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(NAME);
    if (key) (isRemembered ? localStorage : sessionStorage).setItem(NAME, key);
  } catch {
    // As above.
  }
}

/** @returns {Record<string, string>} */
export function keyHeader() {
  // A header takes one character for each byte, and the server compares UTF-8.
  const bytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte));
  return key ? { Authorization: `Bearer ${bytes.join("")}` } : {};
}
