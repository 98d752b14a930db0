// The page: it follows the server, and sends the request.

import { askedIn } from "./asked.js";
import { showLive, toggleCall } from "./call_card.js";
import { announce, byId, say } from "./dom.js";
import { Draft } from "./draft.js";
import { askingForStream, exchange } from "./exchange.js";
import { filesRead, unfold } from "./files.js";
import { listen } from "./gestures.js";
import { getHandler, getStatus, showHandler, showHealth, typedKey } from "./handler.js";
import { finishRecording, isRecording } from "./recorder.js";
import { replyGist } from "./reply.js";
import { beginReply, markIfOld } from "./reply_card.js";
import { RequestCard } from "./request.js";
import { copyCommand, showCommand } from "./terminal.js";

const POLL_MS = 1000;
const MOST_ANNOUNCED = 2000;
let request = null;
let handlerName = null;
let shownVersion = null;
let underWay = null; // The `controller` that stops it, and the promise of its `end`.

async function finishAttaching() {
  await finishRecording();
  await filesRead();
}

function send() {
  if (underWay) return say(byId("hint"), "The reply is still arriving. Wait for it, or stop it.");
  const controller = new AbortController();
  const end = request.attempt(() => sendAndShow(controller.signal)).finally(() => setUnderWay(null));
  setUnderWay({ controller, end });
}

async function sendAndShow(signal) {
  await finishAttaching();
  request.view.check();
  const text = request.chatting ? request.view.text() : request.text;
  const streams = !byId("streaming").hidden && byId("stream").checked;
  const body = unfold(streams ? askingForStream(text) : text);
  const asked = askedIn(text, request.fields);

  const display = request.chatting ? request.view.begin() : beginReply(text);
  announce("Waiting for the reply");
  const outcome = await exchange(body, { key: typedKey(), signal, onPiece: display.add });
  const status = await getStatus(); // A request waits out a reload, so this is the version that answered.
  display.end({ ...outcome, asked, version: status?.version });
  const gist = outcome.error ?? replyGist(outcome);
  announce(`${outcome.status}. ${gist.slice(0, MOST_ANNOUNCED)}`);
  if (outcome.code === 401) askForKey();
}

function askForKey() {
  byId("key-row").hidden = false;
  byId("key").focus();
  if (request) showCommand(request.text);
}

async function stop() {
  underWay?.controller.abort();
  await underWay?.end;
}

/** Send is never `disabled`, which would drop the focus. */
function setUnderWay(sending) {
  underWay = sending;
  if (document.activeElement === byId("stop")) byId("send").focus();
  byId("send").ariaDisabled = sending !== null;
  byId("stop").hidden = sending === null;
  say(byId("hint"), null);
}

function onChange() {
  showCommand(request.text);
  markIfOld(request.text, shownVersion);
}

async function start(handler) {
  handlerName = handler.name;
  request = new RequestCard(await Draft.open(handler.name), { onChange, finishAttaching, stop });
  const onFiles = (files, target) => request.attempt(() => request.view.take(files, target));
  listen({ onSend: send, onStop: stop, onFiles });
  byId("send").onclick = send;
  byId("stop").onclick = stop;
  byId("call").onclick = () => request.attempt(() => toggleCall(typedKey(), shownVersion));
  byId("copy").onclick = () => request.attempt(() => copyCommand(request.text));
}

async function showVersion(version) {
  const handler = await getHandler();
  if (!handler || handler.locked) return;
  if (!request) await start(handler);
  if (handler.name !== handlerName) return location.reload(); // Each handler has its own draft.
  await filesRead();
  if (underWay || isRecording()) return; // They hold on to the controls. The next poll tries again.
  shownVersion = version;
  showHandler(handler);
  showLive(handler);
  request.build(handler);
  onChange();
}

async function follow() {
  const status = await getStatus();
  if (status?.locked && byId("key-row").hidden) askForKey();
  if (!status || status.locked) shownVersion = null; // Another handler may come up at this address.
  else if (status.version !== shownVersion) await showVersion(status.version);
  showHealth(status);
  setTimeout(follow, POLL_MS);
}

follow();
