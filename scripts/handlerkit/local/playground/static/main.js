// The page. `body` is the exact text that will be sent; the form and the JSON editor both write it.

import { curlCommand } from "./curl.js";
import { acceptDrops, button, byId, element, prose, say } from "./dom.js";
import { Form } from "./form.js";
import { shorten, toBase64 } from "./media.js";
import { failure, replyNodes } from "./reply.js";

const POLL_MS = 1000;
const editor = byId("json");
let form = null;
let body = null;

const getJson = async (name) => (await fetch(`/playground/${name}.json`, { cache: "no-store" })).json();
const command = () => curlCommand(`${location.origin}/`, body);
const seconds = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

function setBody(text, example = null) {
  body = text;
  for (const chip of byId("examples").querySelectorAll("button")) chip.ariaPressed = chip === example;
  const shown = shorten(command());
  byId("curl").textContent = shown;
  byId("shortened").hidden = shown === command();
  say(byId("problem"), null);
}

/** Show the request in the form, if that is wanted and it fits, else as JSON. */
function showRequest(inForm) {
  let fits = false;
  try {
    fits = inForm && form !== null && form.fill(JSON.parse(body));
  } catch {
    // Not JSON yet, so it stays in the editor.
  }
  if (!fits) editor.value = body;
  byId("fields").hidden = byId("show-json").ariaPressed = !fits;
  byId("editor").hidden = byId("show-form").ariaPressed = fits;
  return fits;
}

async function send(event) {
  event.preventDefault();
  if (byId("send").disabled) return;
  const started = performance.now();
  const tick = () => say(byId("time"), seconds(performance.now() - started));
  const timer = setInterval(tick, 100);
  byId("send").disabled = true;
  byId("reply").classList.add("stale");
  say(byId("status"), "Waiting", "pill");
  try {
    const response = await fetch("/", { method: "POST", headers: { "Content-Type": "application/json" }, body });
    const text = await response.text();
    tick();
    byId("reply").replaceChildren(...replyNodes(response.ok, text));
    say(byId("status"), `${response.status} ${response.statusText}`, `pill ${response.ok ? "good" : "bad"}`);
  } catch (error) {
    byId("reply").replaceChildren(failure(`No reply: ${error.message}. Is handlerkit serve still running?`));
    say(byId("status"), "No reply", "pill bad");
  }
  clearInterval(timer);
  byId("send").disabled = false;
  byId("reply").classList.remove("stale");
}

async function copy() {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(command());
  } else {
    // Only localhost and HTTPS pages have the clipboard API.
    const holder = document.body.appendChild(element("textarea", { value: command() }));
    holder.select();
    document.execCommand("copy");
    holder.remove();
  }
  byId("copy").textContent = "Copied";
  setTimeout(() => (byId("copy").textContent = "Copy"), 1500);
}

function showDoc(doc) {
  const blocks = doc.split(/\n\n+|\n(?=- )/).map((block) => {
    const className = block.startsWith("- ") ? "bullet" : "";
    return element("p", { className }, ...prose(block.replace(/^- /, "")));
  });
  byId("doc").replaceChildren(...blocks);
  byId("about").hidden = !doc;
}

function showExamples(examples) {
  const chips = examples.map(([name, example]) =>
    button(name.replace(/^\d+[-_]/, "").replace(/[-_]/g, " "), ({ target }) => {
      setBody(JSON.stringify(example, null, 2), target);
      showRequest(true);
    }),
  );
  byId("examples").replaceChildren(element("span", { className: "help" }, "Examples"), ...chips);
  byId("examples").hidden = !chips.length;
  return chips;
}

/** Build the page for the handler as it is now. A request that is being written survives a reload. */
async function showHandler() {
  const handler = await getJson("handler");
  document.title = `${handler.name} · playground`;
  say(byId("name"), handler.name);
  say(byId("summary"), handler.summary);
  say(byId("demo"), handler.demo === null ? null : `Demo: ${handler.demo || "this is a stand-in model."}`);
  showDoc(handler.interface?.doc ?? "");

  const wantsForm = form === null || byId("editor").hidden;
  const onChange = () => setBody(JSON.stringify(form.body(), null, 2));
  form = handler.interface && new Form(handler.interface.request, handler.examples.map(([, each]) => each), onChange);
  byId("fields").replaceChildren(...(form?.nodes ?? []));
  byId("modes").hidden = !form;

  const [first] = showExamples(handler.examples);
  if (body === null && first) return first.click();
  setBody(body ?? JSON.stringify({ inputs: form ? {} : "" }, null, 2));
  showRequest(wantsForm);
}

async function follow(shownVersion) {
  try {
    const { version, loading, error } = await getJson("status");
    if (version !== shownVersion) await showHandler();
    shownVersion = version;
    const [label, tone] = loading ? ["Reloading", ""] : error ? ["Did not start", "bad"] : ["Ready", "good"];
    say(byId("health"), label, `pill ${tone}`);
    say(byId("broken"), loading ? null : error);
  } catch {
    shownVersion = null;
    say(byId("health"), "Offline", "pill bad");
  }
  setTimeout(follow, POLL_MS, shownVersion);
}

byId("request").onsubmit = send;
byId("copy").onclick = copy;
byId("show-json").onclick = () => showRequest(false);
byId("show-form").onclick = () => {
  if (!showRequest(true)) say(byId("problem"), "The form holds one item of valid JSON, with declared fields only.");
};
editor.oninput = () => setBody(editor.value);
acceptDrops(editor, async ([file]) => {
  editor.setRangeText(await toBase64(file));
  setBody(editor.value);
});
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) send(event);
};
// A file dropped beside its target would otherwise replace the page.
document.ondragover = document.ondrop = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
follow(null);
