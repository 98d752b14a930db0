// The microphone and the loudspeaker of a live call. Sound goes both ways as base64 of 16-bit PCM, mono, at 24 kHz.

import { bytesOf } from "./media.js";
import { openMicrophone } from "./recorder.js";

const RATE = 24_000;
const LEAD_SECONDS = 0.2; // Playing begins this late, so that a piece which is held up leaves no gap.
const FAR_AHEAD_SECONDS = 3 * LEAD_SECONDS;

const toBase64 = (pcm) => btoa(String.fromCharCode(...new Uint8Array(pcm.buffer)));

export class Headset {
  #context = new AudioContext({ sampleRate: RATE }); // The browser resamples, both ways.
  #tracks = [];
  #queued = new Set();
  #nextSample = 0; // Where on the context's clock the queued sound ends.

  /** `onSound` gets each piece and its peak. `onLost` is called if the microphone is unplugged or taken away. */
  async listen(onSound, onLost) {
    const stream = await openMicrophone();
    this.#tracks = stream.getTracks();
    if (this.#context.state === "closed") return this.stopListening(); // Hung up while the browser was asking.
    this.#tracks[0].onended = onLost;
    await this.#context.audioWorklet.addModule("/playground/static/capture.js");
    const mono = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };
    const capture = new AudioWorkletNode(this.#context, "capture", mono);
    capture.port.onmessage = ({ data }) => onSound(toBase64(data.pcm), data.peak);
    this.#context.createMediaStreamSource(stream).connect(capture);
  }

  stopListening() {
    for (const track of this.#tracks) track.stop();
  }

  /** Each piece starts on the very sample at which the one before ends. */
  play(base64) {
    const pcm = new Int16Array(bytesOf(base64).buffer);
    if (!pcm.length) return;
    const buffer = new AudioBuffer({ length: pcm.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(pcm, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => this.#queued.delete(source);
    if (this.#secondsQueued() <= 0) this.#nextSample = Math.round((this.#context.currentTime + LEAD_SECONDS) * RATE);
    source.start(this.#nextSample / RATE);
    this.#nextSample += pcm.length;
    this.#queued.add(source);
  }

  /**
   * The caller has begun to talk. What a handler sent far ahead of time is dropped. A full-duplex model sends its
   * sound as it is due, hears the caller too, and decides for itself whether to stop.
   */
  giveWay() {
    if (this.#secondsQueued() < FAR_AHEAD_SECONDS) return;
    for (const source of this.#queued) source.stop();
    this.#nextSample = 0;
  }

  /** With `playOut`, what is queued is still heard. */
  close({ playOut }) {
    this.stopListening();
    if (playOut) setTimeout(() => this.#context.close(), 1000 * (this.#secondsQueued() + LEAD_SECONDS));
    else this.#context.close();
  }

  #secondsQueued() {
    return this.#nextSample / RATE - this.#context.currentTime;
  }
}
