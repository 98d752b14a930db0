// What the page says about the handler: its name, its health and its docstring.

import { byId, element, prose, say } from "./dom.js";
import { explain } from "./exchange.js";
import { parse } from "./json.js";

export const typedKey = () => byId("key").value.trim();

/** Null while the server is away, and `{ locked: true }` while it wants another key. */
async function getJson(path) {
  const key = typedKey();
  try {
    const response = await fetch(path, { cache: "no-store", headers: key ? { Authorization: `Bearer ${key}` } : {} });
    if (response.status === 401) return { locked: true };
    return response.ok ? parse(await response.text()) : null;
  } catch {
    return null;
  }
}

export const getStatus = () => getJson("/playground/status.json");

export async function getHandler() {
  const handler = await getJson("/playground/handler.json");
  if (handler?.server !== "handlerkit") return handler;
  // It may be loading. An Endpoint can always be asked for a stream, but any other handler would see the flag.
  const info = await getJson("/info");
  return { ...handler, streams: info?.streams ?? handler.interface !== null };
}

export function showHealth(status) {
  if (!status) return say(byId("health"), "Offline", "pill bad");
  if (status.locked) return say(byId("health"), "Needs its API_KEY", "pill bad");
  if (status.loading) say(byId("health"), "Reloading", "pill");
  else if (status.error) say(byId("health"), "Did not start", "pill bad");
  else say(byId("health"), "Ready", "pill good");
  say(byId("broken"), !status.loading && status.error ? explain(status) : null);
}

export function showHandler(handler) {
  document.title = `${handler.name} · playground`;
  say(byId("name"), handler.name);
  say(byId("summary"), handler.summary);
  say(byId("demo"), handler.demo === null ? null : `Demo: ${handler.demo || "this is a stand-in model."}`);
  showDoc(handler.interface?.doc ?? "");
  byId("streaming").hidden = !handler.streams;
  const writesText = "generated_text" in (handler.interface?.reply ?? {});
  const takesMessages = "messages" in (handler.interface?.request.properties ?? {});
  byId("no-streaming").hidden = handler.server === "handlerkit" || !(writesText || takesMessages);
}

function showDoc(doc) {
  const blocks = doc.split(/\n\n+|\n(?=- )/).map((block) => {
    const className = block.startsWith("- ") ? "bullet" : "";
    return element("p", { className }, ...prose(block.replace(/^- /, "")));
  });
  byId("doc").replaceChildren(...blocks);
  byId("about").hidden = !doc;
}
