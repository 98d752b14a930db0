// The outcome of a request, laid out for reading.

import { element, notice } from "./dom.js";
import { isObject, parseIfJson, pretty, same, spell } from "./json.js";
import { mediaNode, mediaType, mediaUrl, replaceBase64 } from "./media.js";
import { answer, leftOut, MOST_ITEMS, resultNodes, table } from "./results.js";
import { callNode, callsOf } from "./tools.js";

const TEXT_KEYS = ["generated_text", "summary_text", "translation_text", "text"];
const MOST_IN_A_HEADING = 120;

export const seconds = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

const textKey = (item) => TEXT_KEYS.find((key) => typeof item?.[key] === "string");

/** The model's turn as a message. Null for an error, or if it was stopped before it said anything. */
export function replyMessage({ reply, error, stopped, streamed }) {
  if (error || (stopped && !streamed)) return null;
  if (stopped) return { role: "assistant", content: streamed };
  const [first] = [reply].flat();
  const message = { role: "assistant", content: first?.[textKey(first)] ?? shorten(spell(reply)) };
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
  const events = element("div", { className: "events" });
  const thought = Object.assign(reasoningNode(""), { hidden: true });
  const said = answer("", "waiting");
  return {
    node: element("div", { className: "item" }, events, thought, said),
    add({ text, reasoning, told }) {
      if (told) events.replaceChildren(...keyNodes(told, {}));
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

/** With `brief`, the plain facts beside a text, such as its `usage`, are left to the JSON. */
export function outcomeNodes(outcome, { brief = false } = {}) {
  const { reply, file, error, stopped, streamed, reasoned, told, asked } = outcome;
  if (file) return [mediaNode(file.type, URL.createObjectURL(file), "The reply")];
  if (error || stopped) {
    const soFar = streamed || reasoned ? speechNodes(reasoned, streamed) : [];
    return [...keyNodes(told, {}), ...soFar, error ? notice(error, "bad") : notice("Stopped.", "plain")];
  }
  const isBatch = asked.isBatch && Array.isArray(reply) && reply.length === asked.items.length;
  const context = { asked: asked.items[0], told, brief };
  const nodes = isBatch ? batchNodes(reply, asked.items, context) : valueNodes(reply, context);
  const title = brief ? `${seconds(outcome.ms)} · JSON` : "JSON";
  const raw = element("pre", { tabIndex: 0 }, shorten(pretty(reply)));
  return [...nodes, element("details", { className: "raw" }, element("summary", {}, title), raw)];
}

function shorten(text) {
  return replaceBase64(text, (run) => `${run.slice(0, 24)}… ${run.length.toLocaleString("en")} characters`);
}

function cards(values, nodesOf) {
  const card = (value, index) => element("div", { className: "item" }, ...nodesOf(value, index));
  return [...values.slice(0, MOST_ITEMS).map(card), leftOut(values.length)].filter(Boolean);
}

function batchNodes(replies, items, context) {
  return cards(replies, (reply, index) => {
    const about = shorten(items[index].gist).slice(0, MOST_IN_A_HEADING);
    const heading = element("h3", { dir: "auto" }, `${index + 1}. ${about}`);
    return [heading, ...valueNodes(reply, { ...context, asked: items[index] })];
  });
}

function valueNodes(value, context) {
  const known = resultNodes(value, context.asked.values);
  if (known) return known;
  if (isObject(value)) return objectNodes(value, context);
  if (same(value, [])) return [notice(context.asked.tagsText ? "No entities" : "Nothing found", "none")];
  const isNested = Array.isArray(value) && value.every((each) => isObject(each) || Array.isArray(each));
  if (isNested) return cards(value, (each) => valueNodes(each, context));
  const media = mediaIn(value, "The reply");
  return media.length ? media : [answer(spell(value))];
}

/** What a stream `told` before its text stays above the text, unless the reply lists its own `events`. */
function objectNodes(item, { asked, told, brief }) {
  const others = { ...item };
  const take = (key) => {
    delete others[key];
    return item[key];
  };
  const earlyKeys = "events" in item ? [] : Object.keys(told);
  const early = Object.fromEntries(earlyKeys.map((key) => [key, take(key) ?? told[key]]));
  const nodes = keyNodes(early, asked.values);

  const key = textKey(item);
  if (key) {
    const text = take(key);
    const calls = callsOf(item);
    const spelt = keySpeltBy(text, others);
    if (spelt) nodes.push(table(Object.entries(take(spelt)).map(([name, value]) => [name, spell(value)])));
    else nodes.push(...speechNodes(take("reasoning_content"), text, calls));
    if (calls.length) take("tool_calls");
  }
  const limit = limitReached(item, asked);
  const warnings = Array.isArray(item.warnings) ? take("warnings") : [];
  const notices = [limit, ...warnings].filter(Boolean).map((warning) => notice(spell(warning)));
  return [...nodes, ...notices, ...keyNodes(others, asked.values, { facts: !(brief && key) })];
}

/** The key of the object that a text only repeats as JSON, as extracted values do. */
function keySpeltBy(text, others) {
  const parsed = parseIfJson(text);
  return isObject(parsed) && Object.keys(others).find((key) => same(others[key], parsed));
}

function limitReached({ finish_reason, usage }, { mostTokens }) {
  if (finish_reason === "time_limit") return "Cut short: the reply reached REQUEST_TIME_LIMIT.";
  if (finish_reason !== "length") return null;
  const written = usage?.completion_tokens ?? mostTokens;
  if (written >= mostTokens) return `Cut short: the reply reached max_new_tokens, which is ${mostTokens}.`;
  return "Cut short: the reply reached the end of the model's context, or the handler's own limit on its length.";
}

/** Each result of a known shape under its key, each piece of media, and then the remaining facts. */
function keyNodes(object, asked, { facts = true } = {}) {
  const nodes = [];
  const list = element("dl");
  for (const [key, value] of Object.entries(object)) {
    const known = resultNodes(value, asked, key);
    if (known) nodes.push(element("details", { className: "part", open: true }, element("summary", {}, key), ...known));
    nodes.push(...mediaIn(value, key));
    if (!known && !mediaType(value)) list.append(element("dt", {}, key), element("dd", {}, shorten(spell(value))));
  }
  return facts && list.children.length ? [...nodes, list] : nodes;
}

/** A picture or a player for each piece of media in a value, however deep. */
function mediaIn(value, name) {
  if (Array.isArray(value) || isObject(value)) return Object.values(value).flatMap((each) => mediaIn(each, name));
  const url = mediaUrl(value);
  return url ? [mediaNode(mediaType(value), url, name)] : [];
}
