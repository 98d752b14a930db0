// An audio worklet. It gathers the microphone's samples into pieces of 16-bit PCM, and posts each with its peak.

const PIECE_SECONDS = 0.08;

class Capture extends AudioWorkletProcessor {
  #piece = new Int16Array(Math.round(PIECE_SECONDS * sampleRate));
  #filled = 0;
  #peak = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#piece[this.#filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
      this.#peak = Math.max(this.#peak, Math.abs(sample));
      if (this.#filled < this.#piece.length) continue;
      this.port.postMessage({ pcm: this.#piece, peak: this.#peak });
      this.#filled = 0;
      this.#peak = 0;
    }
    return true;
  }
}

registerProcessor("capture", Capture);
