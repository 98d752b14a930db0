// The microphone button, and the card with a live call's settings, state and words.

import { Call } from "./call.js";
import { button, byId, say } from "./dom.js";
import { Form } from "./form.js";
import { same } from "./json.js";
import { EXAMPLE_TOOL } from "./tools.js";

const TITLES = { conversation: "Live conversation", transcription: "Live transcription" };
const VERBS = { conversation: "Talk", transcription: "Dictate" };
const HINTS = {
  Connecting: "Nothing is heard yet. Allow the microphone, if the browser asks.",
  Listening: "Say something.",
  Finishing: "Waiting for the last words.",
};
let live = null; // The handler's `intent`, and the fields of its `session`.
let settings = null;
let call = null;

const isUnderWay = () => call !== null && call.state !== "Ended";
const chosenSettings = () => settings?.body().parameters ?? {};

export function showLive(handler) {
  const declared = handler.interface?.live ?? null;
  const isServed = handler.server === "handlerkit";
  byId("call-card").hidden = !declared;
  byId("call").hidden = !declared || !isServed;
  byId("call-content").hidden = !isServed;
  byId("no-call").hidden = isServed;
  if (!declared || same(declared, live)) return;
  live = declared;
  say(byId("call-title"), TITLES[live.intent]);
  byId("call-log").dataset.intent = live.intent;
  buildSettings();
  showState();
}

/** Throws a Problem for a setting that cannot be sent. */
export function toggleCall(key, version) {
  if (isUnderWay()) return call.hangUp();
  settings.check();
  call = new Call(live.intent, showState);
  showState();
  byId("call-card").scrollIntoView({ block: "start" });
  return call.start(chosenSettings(), key, version);
}

function buildSettings() {
  const kept = chosenSettings();
  settings = new Form("session", { properties: live.session, required: [] }, [], () => {});
  settings.fill(kept);
  byId("call-settings").replaceChildren(...settings.nodes);
  byId("sessions-more")?.removeAttribute("open");
  const tools = [{ type: "function", ...EXAMPLE_TOOL.function }];
  byId("session-tools")?.after(button("Use an example tool", () => settings.fill({ ...chosenSettings(), tools })));
}

function showState() {
  const isListening = call?.state === "Listening";
  say(byId("call-state"), call?.state, isListening ? "pill good" : "pill");
  say(byId("call-verb"), isUnderWay() ? "Hang up" : VERBS[live.intent]);
  byId("call").classList.toggle("on", isUnderWay());
  byId("level").hidden = !isListening;
  byId("call-settings").hidden = isUnderWay(); // They are sent once, as the call begins.
  byId("call-log").dataset.hint = HINTS[call?.state] ?? `Press ${VERBS[live.intent]}, and speak.`;
}
