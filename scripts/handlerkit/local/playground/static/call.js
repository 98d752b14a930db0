// One live call, in OpenAI's Realtime events on /v1/realtime.

import { CallLog } from "./call_log.js";
import { byId } from "./dom.js";
import { getStatus } from "./handler.js";
import { Headset } from "./headset.js";
import { parse } from "./json.js";

const NORMAL_CLOSURE = 1000;
const NOT_CONNECTED = "The WebSocket was refused. A proxy must pass its Upgrade and Host headers.";

export class Call {
  state = "Connecting"; // Then "Listening", perhaps "Finishing", and "Ended".
  #log = new CallLog(byId("call-log"));
  #headset = new Headset();
  #socket = null;
  #intent;
  #onChange;
  #lastError = null; // Its line in the log.

  constructor(intent, onChange) {
    this.#intent = intent;
    this.#onChange = onChange;
  }

  /** `version` is that of the handler, by which a reload can be told from a lost connection. */
  async start(settings, key, version) {
    try {
      const onLost = () => this.#end("The microphone was disconnected, so the call ended.", "bad");
      await this.#headset.listen((audio, peak) => this.#hear(audio, peak), onLost);
    } catch (error) {
      this.#end(`Cannot use the microphone: ${error.message}.`, "bad");
    }
    if (this.state === "Ended") return;
    const address = `${location.origin.replace("http", "ws")}/v1/realtime?intent=${this.#intent}`;
    this.#socket = new WebSocket(address, protocols(key));
    this.#socket.onopen = () => this.#send("session.update", { session: settings });
    this.#socket.onmessage = ({ data }) => this.#receive(parse(data));
    this.#socket.onclose = (event) => this.#explainClose(event, version);
  }

  /** A transcription first waits for the last words, unless it is hung up again. */
  hangUp() {
    if (this.#intent !== "transcription" || this.state !== "Listening") return this.#end("You hung up.", "plain");
    this.#headset.stopListening();
    this.#send("input_audio_buffer.commit");
    this.#send("input_audio_buffer.clear"); // It is acknowledged once the handler has answered the commit.
    this.#become("Finishing");
  }

  #hear(audio, peak) {
    if (this.state !== "Listening") return;
    this.#send("input_audio_buffer.append", { audio });
    byId("level").value = Math.sqrt(peak);
  }

  #receive(event) {
    this.#handlers[event.type]?.(event);
  }

  #handlers = {
    "session.updated": () => this.#become("Listening"),
    "input_audio_buffer.speech_started": ({ item_id }) => {
      this.#headset.giveWay();
      this.#log.add("user", item_id);
    },
    "input_audio_buffer.cleared": () => this.#end("You hung up.", "plain"),
    "conversation.item.input_audio_transcription.delta": ({ item_id, delta }) => this.#log.add("user", item_id, delta),
    "conversation.item.input_audio_transcription.completed": ({ item_id, transcript }) => {
      this.#log.finish("user", item_id, transcript);
    },
    "conversation.item.input_audio_transcription.failed": ({ item_id, error }) => {
      this.#log.finish("user", item_id);
      this.#log.note(error.message, "bad");
    },
    "response.output_audio.delta": ({ response_id, delta }) => {
      this.#log.add("assistant", response_id);
      this.#headset.play(delta);
    },
    "response.output_audio_transcript.delta": (event) => this.#log.add("assistant", event.response_id, event.delta),
    "response.output_text.delta": (event) => this.#log.add("assistant", event.response_id, event.delta),
    "response.function_call_arguments.done": (event) => {
      this.#log.ask(event, (output) => this.#sendResult(event.call_id, output));
    },
    "response.done": ({ response }) => this.#log.finish("assistant", response.id),
    error: ({ error }) => {
      if (this.state === "Connecting") return this.#end(error.message, "bad");
      this.#lastError = this.#log.note(error.message, "bad");
    },
  };

  #sendResult(call_id, output) {
    this.#send("conversation.item.create", { item: { type: "function_call_output", call_id, output } });
    this.#send("response.create");
  }

  #send(type, fields = {}) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  /** A browser does not tell why a handshake was refused, and a server that is killed gives no reason. */
  async #explainClose({ code, reason }, version) {
    if (code === NORMAL_CLOSURE && !reason) return this.#end("The handler ended the call.", "plain", { playOut: true });
    let cause = reason || (this.state === "Connecting" ? NOT_CONNECTED : "The connection was lost.");
    if (reason && this.#lastError?.textContent.startsWith(reason)) {
      cause = this.#lastError.textContent; // A close frame has room for only the start of it.
      this.#lastError.remove();
    }
    const line = this.#end(`The call ended. ${cause}`, "bad");
    const status = await getStatus();
    const isReloaded = status?.loading || status?.version !== version;
    if (!status) line.textContent = "The call ended. The server has stopped.";
    else if (status.locked) line.textContent = "The call needs the server's API_KEY.";
    else if (isReloaded) line.textContent = "The call ended. The handler was reloaded.";
  }

  #end(why, tone, { playOut = false } = {}) {
    if (this.state === "Ended") return null;
    this.#headset.close({ playOut });
    if (this.#socket) Object.assign(this.#socket, { onclose: null, onmessage: null }).close(NORMAL_CLOSURE);
    this.#log.close();
    this.#become("Ended");
    return this.#log.note(why, tone);
  }

  #become(state) {
    this.state = state;
    this.#onChange();
  }
}

/** A browser cannot set a WebSocket's headers, so the key goes as a subprotocol, in the characters that one allows. */
function protocols(key) {
  const encoded = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return key ? ["realtime", `openai-insecure-api-key.${encoded}`] : ["realtime"];
}
