// The outcome of a request, laid out for reading.

import { element, notice } from "./dom.js";
import { isObject, pretty, spell } from "./json.js";
import { mediaNode, mediaType, mediaUrl, replaceBase64 } from "./media.js";
import { callNode, callsOf } from "./tools.js";

const MOST_ITEMS = 100;

const answer = (text, state = "") => element("p", { className: `answer ${state}`, dir: "auto" }, text);

export const seconds = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

/** The model's turn as a message. Null for an error, or if it was stopped before it said anything. */
export function replyMessage({ reply, error, stopped, streamed }) {
  if (error || (stopped && !streamed)) return null;
  if (stopped) return { role: "assistant", content: streamed };
  const [first] = [reply].flat();
  const message = { role: "assistant", content: spell(first?.generated_text ?? shorten(spell(reply))) };
  if (first?.reasoning_content) message.reasoning_content = first.reasoning_content;
  if (callsOf(first).length) message.tool_calls = first.tool_calls;
  return message;
}

/** For a screen reader. */
export function replyGist(outcome) {
  const message = replyMessage(outcome);
  const calls = callsOf(message).map((call) => ` Calls ${spell(call.function.name)}.`);
  return (message?.content ?? "") + calls.join("");
}

/** A turn of the model's: its reasoning, its text, and then its calls. */
export function speechNodes(reasoning, text, calls = []) {
  const nodes = reasoning ? [reasoningNode(spell(reasoning))] : [];
  if (text || !calls.length) nodes.push(answer(text));
  return [...nodes, ...calls.map(callNode)];
}

/** The place where a reply's pieces gather, until its outcome replaces them. */
export function arriving() {
  const thought = Object.assign(reasoningNode(""), { hidden: true });
  const said = answer("", "waiting");
  return {
    node: element("div", { className: "item" }, thought, said),
    add({ text, reasoning }) {
      if (text) said.append(text);
      if (!reasoning) return;
      thought.hidden = false;
      thought.lastChild.append(reasoning);
    },
  };
}

function reasoningNode(text) {
  const words = element("p", { dir: "auto" }, text);
  return element("details", { className: "reasoning", open: true }, element("summary", {}, "Reasoning"), words);
}

/** With `brief`, all but the text, media and warnings is folded away. */
export function outcomeNodes(outcome, { brief = false } = {}) {
  const { reply, error, stopped, streamed, reasoned } = outcome;
  const soFar = streamed || reasoned ? speechNodes(reasoned, streamed) : [];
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
  const others = { ...item };
  if (typeof item.generated_text === "string") {
    const calls = callsOf(item);
    node.append(...speechNodes(item.reasoning_content, item.generated_text, calls));
    delete others.generated_text;
    delete others.reasoning_content;
    if (calls.length) delete others.tool_calls;
  }
  for (const [key, value] of Object.entries(others)) {
    if (key === "warnings" && Array.isArray(value)) {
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
