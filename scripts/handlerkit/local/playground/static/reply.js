// A reply, laid out for reading.

import { element, isObject } from "./dom.js";
import { preview, shorten } from "./media.js";

export function replyNodes(ok, text) {
  let reply;
  try {
    reply = JSON.parse(text);
  } catch {
    return [failure(text)];
  }
  if (!ok) return [failure(reply?.error ?? text)];
  const items = Array.isArray(reply) && reply.length && reply.every(isObject) ? reply : [reply];
  const raw = element("pre", {}, shorten(JSON.stringify(reply, null, 2)));
  return [...items.map(item), element("details", {}, element("summary", {}, "JSON"), raw)];
}

export const failure = (message) => element("p", { className: "notice bad" }, message);

const answer = (text) => element("p", { className: "answer", dir: "auto" }, text);
const spell = (value) => shorten(typeof value === "string" ? value : JSON.stringify(value));

function item(reply) {
  const node = element("div", { className: "item" });
  if (!isObject(reply)) {
    node.append(preview(reply) ?? answer(spell(reply)));
    return node;
  }
  const facts = element("dl");
  for (const [key, value] of Object.entries(reply)) {
    if (key === "generated_text" && typeof value === "string") {
      node.prepend(answer(value));
    } else if (key === "warnings" && Array.isArray(value)) {
      node.append(...value.map((warning) => element("p", { className: "notice" }, spell(warning))));
    } else {
      const media = preview(value);
      if (media) node.append(media);
      else facts.append(element("dt", {}, key), element("dd", {}, spell(value)));
    }
  }
  if (facts.children.length) node.append(facts);
  return node;
}
