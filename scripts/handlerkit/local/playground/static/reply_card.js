// The reply card, which shows the last outcome outside a conversation, and says when it is out of date.

import { byId, following, say } from "./dom.js";
import { arriving, outcomeNodes, seconds } from "./reply.js";

const TICK_MS = 100;
const content = byId("reply");
let answered = null; // The request's `text` and the handler's `version` behind what is shown.

/** Show that `text` was sent. The result shows its reply as it arrives. */
export function beginReply(text) {
  answered = { text };
  for (const { src } of content.querySelectorAll("img, audio")) URL.revokeObjectURL(src);
  const streamed = arriving();
  content.replaceChildren(streamed.node);
  markIfOld(text);
  say(byId("status"), "Waiting", "pill");
  const started = performance.now();
  const timer = setInterval(() => say(byId("time"), seconds(performance.now() - started)), TICK_MS);
  bringIntoSight();
  return {
    add(piece) {
      say(byId("status"), "Streaming");
      following(content, () => streamed.add(piece));
    },
    end(outcome) {
      clearInterval(timer);
      answered.version = outcome.version;
      const show = () => content.replaceChildren(...outcomeNodes(outcome));
      const hasStreamed = outcome.streamed || outcome.reasoned;
      if (hasStreamed) following(content, show);
      else show();
      say(byId("time"), seconds(outcome.ms));
      say(byId("status"), outcome.status, `pill ${tone(outcome)}`);
      const isWritingAgain = !byId("old").hidden;
      if (!hasStreamed && !isWritingAgain) bringIntoSight();
    },
  };
}

export function markIfOld(text, version) {
  let cause = null;
  if (answered?.version < version) cause = "the handler has reloaded";
  if (answered && answered.text !== text) cause = "the request has changed";
  say(byId("old"), cause && `Old reply: ${cause} since.`);
  content.classList.toggle("old", cause !== null);
}

function tone({ error, stopped }) {
  if (stopped) return "";
  return error ? "bad" : "good";
}

function bringIntoSight() {
  byId("reply-card").scrollIntoView({ block: "start" });
}
