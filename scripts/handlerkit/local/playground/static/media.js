// Images and sound, which travel as base64.

import { element } from "./dom.js";

// The format is read from the bytes. SVG is left out, since it is markup.
const SIGNATURES = [
  [/^\x89PNG/, "image/png"],
  [/^\xff\xd8\xff/, "image/jpeg"],
  [/^GIF8/, "image/gif"],
  [/^BM.{4}\0{4}/s, "image/bmp"],
  [/^RIFF.{4}WEBP/s, "image/webp"],
  [/^.{4}ftypavif/s, "image/avif"],
  [/^RIFF.{4}WAVE/s, "audio/wav"],
  [/^fLaC/, "audio/flac"],
  [/^OggS/, "audio/ogg"],
  [/^(ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])/, "audio/mpeg"],
  [/^\x1a\x45\xdf\xa3/, "audio/webm"],
  [/^.{4}ftyp(M4A|mp4|iso)/s, "audio/mp4"],
];

const SHORTEST = 40;

export const withoutDataPrefix = (text) => text.replace(/^data:[^,]*,/, "");

const decode = (base64) => atob(withoutDataPrefix(base64).replaceAll("-", "+").replaceAll("_", "/"));

export function bytesOf(base64) {
  const text = decode(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

/** The type of a value that is media in base64, such as "image/png", else undefined. Only its start is read. */
export function mediaType(value) {
  if (typeof value !== "string" || value.length < SHORTEST) return undefined;
  try {
    const start = decode(withoutDataPrefix(value).slice(0, SHORTEST));
    return SIGNATURES.find(([signature]) => signature.test(start))?.[1];
  } catch {
    return undefined;
  }
}

/** An address that the page can show or play, or null for what is not media. */
export function mediaUrl(base64) {
  const type = mediaType(base64);
  if (!type) return null;
  try {
    return URL.createObjectURL(new Blob([bytesOf(base64)], { type }));
  } catch {
    return null;
  }
}

/** A player or a picture. `name` is what a screen reader calls it. */
export function mediaNode(type, src, name) {
  if (type.startsWith("audio")) return element("audio", { src, controls: true, ariaLabel: name });
  return element("img", { src, alt: name, className: "preview" });
}

/** Text with each long run of base64 passed through `replace`. */
export function replaceBase64(text, replace) {
  return text.replace(/[\w+/=-]+/g, (run) => (run.length > 200 ? replace(run) : run));
}
