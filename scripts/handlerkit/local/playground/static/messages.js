// Between messages in the OpenAI chat form and drafts, which are `{text, files}`.

import { Problem } from "./dom.js";
import { fileType } from "./files.js";
import { isObject } from "./json.js";
import { withoutDataPrefix } from "./media.js";

export const isBlank = ({ text, files }) => !text.trim() && !files.length;

export function joinDrafts(drafts) {
  const texts = drafts.map((draft) => draft.text).filter(Boolean);
  return { text: texts.join("\n\n"), files: drafts.flatMap((draft) => draft.files) };
}

export function toMessage({ text, files }) {
  if (!files.length) return { role: "user", content: text };
  const parts = files.map(filePart);
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: parts };
}

/** Throws a Problem for a message that a draft cannot hold. */
export function toDraft(message) {
  if (!isObject(message) || typeof message.role !== "string") {
    throw new Problem("Each of messages must be an object with a role.");
  }
  const draft = { text: "", files: [] };
  for (const part of [message.content ?? []].flat()) {
    const text = part?.text ?? part;
    const file = part?.image_url?.url ?? part?.input_audio?.data;
    if (typeof text === "string") draft.text += text;
    else if (typeof file === "string") draft.files.push(file);
    else throw new Problem("A part of messages is not text, image_url or input_audio, so the chat cannot show it.");
  }
  return draft;
}

function filePart(file) {
  const type = fileType(file) || "application/octet-stream";
  const data = withoutDataPrefix(file);
  if (!type.startsWith("audio")) return { type: "image_url", image_url: { url: `data:${type};base64,${data}` } };
  const format = type.replace("audio/", "").replace("mpeg", "mp3");
  return { type: "input_audio", input_audio: { data, format } };
}
