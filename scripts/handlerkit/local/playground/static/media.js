// Images and audio, which travel as base64.

import { acceptDrops, button, element } from "./dom.js";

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

/** A player or a picture for a value that is media in base64, else null. */
export function preview(value) {
  if (typeof value !== "string" || value.length < 40) return null;
  let bytes;
  try {
    bytes = atob(value.replace(/^data:[^,]*,/, "").replaceAll("-", "+").replaceAll("_", "/"));
  } catch {
    return null;
  }
  const type = SIGNATURES.find(([signature]) => signature.test(bytes))?.[1];
  if (!type) return null;
  const src = URL.createObjectURL(new Blob([Uint8Array.from(bytes, (byte) => byte.charCodeAt(0))], { type }));
  return type.startsWith("audio")
    ? element("audio", { src, controls: true })
    : element("img", { src, alt: "Image", className: "preview" });
}

export function toBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** Text with its runs of base64 cut short, for display. */
export function shorten(text) {
  const cut = (run) => (run.length > 200 ? `${run.slice(0, 24)}… ${run.length.toLocaleString("en")} characters` : run);
  return text.replace(/[\w+/=-]+/g, cut);
}

/** A control that takes files by drop, paste, picker or microphone. */
export function mediaControl(id, kind, many, onChange) {
  let values = [];
  const previews = element("div", { className: "previews" });
  const problem = element("p", { className: "help bad" });
  const remove = button("Remove", () => change([]));
  const picker = element("input", { id, type: "file", accept: `${kind}/*`, multiple: many, hidden: true });

  function set(value) {
    values = [value ?? []].flat();
    const shown = values.map((each) => preview(each) ?? "A file that this browser cannot preview.");
    previews.replaceChildren(...(values.length ? shown : [`Drop ${kind === "image" ? "an image" : "a recording"} here`]));
    remove.hidden = !values.length;
    problem.hidden = true;
  }
  function change(value) {
    set(value);
    onChange();
  }
  function fail(error) {
    Object.assign(problem, { textContent: error.message, hidden: false });
  }
  async function add(files) {
    try {
      const added = await Promise.all(files.map(toBase64));
      change(many ? [...values, ...added] : added[0]);
    } catch (error) {
      fail(error);
    }
  }

  picker.onchange = () => add([...picker.files]).then(() => (picker.value = ""));
  const choose = button("Choose a file", () => picker.click());
  const buttons = element("div", { className: "chips" }, choose, kind === "audio" && recordButton(add, fail), remove);
  const node = element("div", { className: "drop" }, previews, buttons, problem, picker);
  node.onpaste = (event) => event.clipboardData.files.length && add([...event.clipboardData.files]);
  acceptDrops(node, add);
  set();
  return { node, set, get: () => (many && values.length ? values : values[0]) };
}

function recordButton(onRecorded, onError) {
  let recorder = null;
  const node = button("Record", async () => {
    if (recorder) return recorder.stop();
    try {
      if (!navigator.mediaDevices) throw new Error("browsers allow it only on localhost or over HTTPS");
      const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
      recorder = new MediaRecorder(stream);
      recorder.ondataavailable = ({ data }) => {
        stream.getTracks().forEach((track) => track.stop());
        recorder = null;
        Object.assign(node, { textContent: "Record", className: "" });
        onRecorded([data]);
      };
      recorder.start();
      Object.assign(node, { textContent: "Stop recording", className: "bad" });
    } catch (error) {
      onError(new Error(`Cannot record: ${error.message}. Allow the microphone, or choose a file.`));
    }
  });
  return node;
}
