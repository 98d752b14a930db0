// The files of a request. Each stands in its text as a short label, such as «tone.wav, 21 MB #k3f9a1», and becomes
// base64 only on the way out. So editing, comparing and saving a request cost the same whatever it carries.

import { element, Problem } from "./dom.js";
import { keepFile, keptFiles } from "./file_store.js";
import { mediaNode, mediaType, mediaUrl, replaceBase64, withoutDataPrefix } from "./media.js";

const LABEL = /«[^«»]* #[a-z\d]{6}»/g;
const files = new Map(); // By label: `base64`, `type`, and `url` once it has been shown.
const reading = new Set();

/** Bring back the files that a text from before a page load names. */
export async function recallFiles(text) {
  for (const [label, file] of await keptFiles(text.match(LABEL) ?? [])) files.set(label, file);
}

/** Read the user's files, and give their labels to `onRead`. */
export async function readFiles(chosen, onRead) {
  const work = Promise.all(chosen.map(readFile)).then(onRead);
  reading.add(work);
  await work.finally(() => reading.delete(work));
}

export const filesRead = () => Promise.allSettled(reading);

/** Text with labels in place of its media. */
export function fold(text) {
  return replaceBase64(text, (run) => {
    const type = mediaType(run);
    if (!type) return run;
    const known = [...files.keys()].find((label) => files.get(label).base64 === run);
    return known ?? addFile(type.replace("/", "."), run, type);
  });
}

/** Text with base64 in place of its labels. */
export function unfold(text) {
  return text.replace(LABEL, (label) => {
    if (!files.has(label)) throw new Problem(`The page no longer has ${label}. Remove it, and attach it again.`);
    return files.get(label).base64;
  });
}

export const namesFiles = (text) => text.search(LABEL) >= 0;

/** The type of a value that is a label or base64, such as "image/png", else undefined. */
export function fileType(value) {
  return fileOf(value)?.type ?? mediaType(value);
}

/** The name and size of a value that is a label. */
export function fileName(value) {
  if (!fileOf(value)) return "A file that the page cannot show";
  return withoutDataPrefix(fold(value)).slice(1, -" #k3f9a1»".length);
}

/** The picture or the player, above the file's name. */
export function fileFigure(value) {
  const file = fileOf(value);
  if (file) file.url ??= mediaUrl(file.base64);
  const name = fileName(value);
  const media = file?.url && mediaNode(file.type, file.url, name);
  return element("figure", {}, media, element("figcaption", {}, name));
}

function fileOf(value) {
  if (typeof value !== "string") return undefined;
  return files.get(withoutDataPrefix(fold(value)));
}

function readFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(new Problem(`Cannot read ${file.name}: ${reader.error.message}`));
    reader.onload = () => {
      const base64 = reader.result.slice(reader.result.lastIndexOf(",") + 1);
      resolve(addFile(file.name, base64, mediaType(base64) ?? file.type));
    };
    reader.readAsDataURL(file);
  });
}

function addFile(name, base64, type) {
  const plainName = name.replace(/["\\«»\p{Cc}]/gu, "_").slice(-80); // A label needs no escapes in JSON.
  const id = Math.random().toString(36).slice(2, 8).padEnd(6, "0");
  const label = `«${plainName.toWellFormed()}, ${size(base64.length * 0.75)} #${id}»`;
  files.set(label, { base64, type });
  keepFile(label, { base64, type });
  return label;
}

function size(bytes) {
  return bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}
