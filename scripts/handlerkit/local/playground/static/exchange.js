// One request to the server, answered whole or as server-sent events.

import { isObject, parse, parseIfJson, spell } from "./json.js";

/** The body with `"stream": true`, unless it says otherwise itself, or is a batch, which cannot stream. */
export function askingForStream(text) {
  const body = parse(text);
  if (!isObject(body) || Array.isArray(body.inputs)) return text;
  return JSON.stringify({ stream: true, ...body });
}

/**
 * Send a body, and give its outcome: `status`, `ms`, the `streamed` text and `reasoned` text, what the handler's other
 * events `told`, and one of `reply`, `file`, `error` and `stopped`. `onPiece` gets each `{text, reasoning}` of a stream,
 * or all that was `told` so far.
 */
export async function exchange(body, { key, signal, onPiece }) {
  const started = performance.now();
  const outcome = { status: "No reply", streamed: "", reasoned: "", told: {} };
  const headers = { "Content-Type": "application/json", "X-Handlerkit-Debug": "1" };
  if (key) headers.Authorization = `Bearer ${key}`;
  try {
    const response = await fetch("/", { method: "POST", headers, body, signal });
    outcome.code = response.status;
    outcome.status = `${response.status} ${response.statusText}`;
    const isStream = response.headers.get("Content-Type")?.startsWith("text/event-stream");
    const keep = (piece) => {
      if (piece.told) return onPiece({ told: Object.assign(outcome.told, piece.told) });
      outcome.streamed += piece.text;
      outcome.reasoned += piece.reasoning;
      onPiece(piece);
    };
    Object.assign(outcome, isStream ? await readStream(response, keep) : await readWhole(response));
  } catch (error) {
    if (signal.aborted) Object.assign(outcome, { status: "Stopped", stopped: true });
    else Object.assign(outcome, { status: "No reply", error: lostConnection(error.message) });
  }
  return { ...outcome, ms: performance.now() - started };
}

const lostConnection = (cause) => `The connection failed (${cause}). The server may have stopped or reloaded.`;

/** An error as the server reports it, with the file and the line if it was a bug. */
export function explain({ error, crash }) {
  if (!crash) return spell(error);
  return `${spell(error)}\n${crash.type} at ${crash.file}:${crash.line}`;
}

async function readWhole(response) {
  const isFile = /^(audio|image)\//.test(response.headers.get("Content-Type"));
  if (response.ok && isFile) return { file: await response.blob() };
  const text = await response.text();
  const reply = parseIfJson(text);
  if (response.ok && reply !== undefined) return { reply };
  if (reply?.error) return { error: explain(reply) };
  return { error: text || "The server gave no reason." };
}

async function readStream(response, onPiece) {
  for await (const { name, data } of events(response)) {
    if (name === "reply") return { reply: data.reply };
    if (name === "error") return { status: "Failed", error: explain(data) };
    if (name === "handler" && !("text" in data)) onPiece({ told: data });
    const text = textOrNothing(name === "handler" ? data.text : data.token?.text);
    const reasoning = textOrNothing(data.reasoning_content);
    if (text || reasoning) onPiece({ text, reasoning });
  }
  return { status: "Failed", error: lostConnection("the stream ended early") };
}

const textOrNothing = (value) => (typeof value === "string" ? value : "");

/** Each event is an optional `event:` line, and one `data:` line of JSON. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let name = null;
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event:")) name = line.slice("event:".length).trim();
      if (line.startsWith("data:")) yield { name, data: parse(line.slice("data:".length)) };
      if (line === "") name = null;
    }
  }
}
