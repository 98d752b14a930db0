// The microphone. There is one recording at a time.

import { button, Problem } from "./dom.js";

const CAUSES = {
  NotAllowedError: "permission was refused. Allow the microphone in this site's settings",
  NotFoundError: "no microphone was found",
  NotReadableError: "another program may be holding the microphone",
};
let recording = null; // A promise of the function that ends it.

export const isRecording = () => recording !== null;

/** Browsers cancel the loudspeaker's echo by default, so a model does not hear itself. */
export async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("browsers allow it only on localhost or over HTTPS");
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: true });
  } catch (error) {
    throw new Error(CAUSES[error.name] ?? error.message);
  }
}

/** End the recording, if there is one, and wait until its control has it. */
export async function finishRecording() {
  const finish = await recording;
  await finish?.();
}

export function recordButton(id, onRecorded, onProblem) {
  const node = button("Record", toggle, { id });

  async function toggle() {
    if (recording) return finishRecording();
    recording = start().catch((error) => {
      recording = null;
      onProblem(new Problem(`Cannot record: ${error.message}. You can choose a file instead.`));
    });
  }

  async function start() {
    const stream = await openMicrophone();
    const recorder = new MediaRecorder(stream);
    const sound = new Promise((resolve) => (recorder.ondataavailable = resolve));
    const handedOver = sound.then(async ({ data }) => {
      for (const track of stream.getTracks()) track.stop();
      Object.assign(node, { textContent: "Record", className: "" });
      await onRecorded([new File([data], "Recording", { type: data.type })]);
      recording = null;
    });
    recorder.start();
    Object.assign(node, { textContent: "Stop recording", className: "bad" });
    return () => {
      recorder.stop();
      return handedOver;
    };
  }

  return node;
}
