// The outcome of a request, laid out for reading.

import { element, notice } from "./dom.js";
import { isObject, pretty, spell } from "./json.js";
import { mediaNode, mediaType, mediaUrl, replaceBase64 } from "./media.js";

const MOST_ITEMS = 100;

export const answer = (text, state = "") => element("p", { className: `answer ${state}`, dir: "auto" }, text);

export const seconds = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

/** What the model said, in an outcome that is no error. Null if it was stopped before it said anything. */
export function replyText({ reply, stopped, streamed }) {
  if (stopped) return streamed || null;
  const [first] = [reply].flat();
  return spell(first?.generated_text ?? shorten(spell(reply)));
}

/** With `brief`, all but the text, media and warnings is folded away. */
export function outcomeNodes(outcome, { brief = false } = {}) {
  const { reply, error, stopped, streamed } = outcome;
  const soFar = streamed ? [answer(streamed)] : [];
  if (error) return [...soFar, notice(error, "bad")];
  if (stopped) return [...soFar, notice("Stopped.", "plain")];
  const isList = Array.isArray(reply) && reply.length > 0 && reply.every(isObject);
  const items = isList ? reply : [reply];
  const nodes = items.slice(0, MOST_ITEMS).map((item) => itemNode(item, brief));
  if (items.length > MOST_ITEMS) nodes.push(notice(`${items.length - MOST_ITEMS} more are in the JSON.`, "plain"));
  const title = brief ? `${seconds(outcome.ms)} · JSON` : "JSON";
  const raw = element("pre", { tabIndex: 0 }, shorten(pretty(reply)));
  return [...nodes, element("details", { className: "raw" }, element("summary", {}, title), raw)];
}

function shorten(text) {
  return replaceBase64(text, (run) => `${run.slice(0, 24)}… ${run.length.toLocaleString("en")} characters`);
}

function itemNode(item, brief) {
  const node = element("div", { className: "item" });
  if (!isObject(item)) {
    const media = mediaIn(item, "The reply");
    node.append(...(media.length ? media : [answer(spell(item))]));
    return node;
  }
  const facts = element("dl");
  for (const [key, value] of Object.entries(item)) {
    if (key === "generated_text" && typeof value === "string") {
      node.prepend(answer(value));
    } else if (key === "warnings" && Array.isArray(value)) {
      node.append(...value.map((warning) => notice(spell(warning))));
    } else {
      node.append(...mediaIn(value, key));
      if (!mediaType(value)) facts.append(element("dt", {}, key), element("dd", {}, shorten(spell(value))));
    }
  }
  if (facts.children.length && !(brief && "generated_text" in item)) node.append(facts);
  return node;
}

/** A picture or a player for each piece of media in a value, however deep. */
function mediaIn(value, name) {
  if (Array.isArray(value) || isObject(value)) return Object.values(value).flatMap((each) => mediaIn(each, name));
  const url = mediaUrl(value);
  return url ? [mediaNode(mediaType(value), url, name)] : [];
}
