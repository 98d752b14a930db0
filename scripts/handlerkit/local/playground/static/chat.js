// A request as a conversation, for handlers that take `messages`. What is being typed ends the request: the
// results of the model's last calls, and then the user's message.

import { button, byId, element, following, notice, Problem, reveal } from "./dom.js";
import { fileFigure } from "./files.js";
import { Form } from "./form.js";
import { parse, pretty, same } from "./json.js";
import { mediaControl } from "./media_control.js";
import { isBlank, joinDrafts, toDraft, toMessage } from "./messages.js";
import { arriving, outcomeNodes, replyMessage, speechNodes } from "./reply.js";
import { fieldCalled, fieldValues, findField, isMedia, types } from "./schema.js";
import { callsOf, EXAMPLE_TOOL, Results } from "./tools.js";

const SPEAKERS = { user: "You", assistant: "Model", tool: "Tool result" };
const TYPED_ROLES = { user: "turn mine", tool: "turn mine tool" }; // With their turns' classes.
const MAIN_SETTINGS = ["system_prompt", "tools"];

export const canChat = ({ properties }) => "messages" in properties && types(properties.messages).includes("array");

export class Chat {
  isAnswering = false;
  #transcript = byId("transcript");
  #input = byId("message");
  #history = [];
  #fields;
  #promptField; // This and the file fields would add to the last message, so the draft stands in for them.
  #fileFields = [];
  #attachments;
  #results;
  #settings;
  #exampleTool = button("Use an example tool", () => this.#declareExampleTool());
  #required;
  #stored;
  #onChange;

  /** `stored` is the page's Draft, which keeps the last reply while the request leaves it out. */
  constructor({ properties, required }, stored, onChange) {
    this.#fields = properties;
    this.#required = required;
    this.#stored = stored;
    this.#onChange = onChange;
    this.#results = new Results(byId("results"), onChange);
    const optional = Object.keys(properties).filter((name) => !required.includes(name));
    const isBareText = (field) => field["x-bare"] && field.type === "string";
    const prompt = fieldCalled(properties, "prompt") ?? findField(properties, isBareText);
    this.#promptField = optional.find((name) => name === prompt);
    if (properties.messages["x-media"]) this.#fileFields = optional.filter((name) => isMedia(properties[name]));

    const kinds = [...new Set(this.#fileFields.map((name) => properties[name]["x-media"]))];
    this.#attachments = mediaControl("attachments", kinds, true, onChange);
    Object.assign(this.#attachments.node, { hidden: !kinds.length, ariaLabel: "Attachments" });
    byId("attached").replaceChildren(this.#attachments.node);

    const covered = ["messages", this.#promptField, ...this.#fileFields];
    const others = Object.fromEntries(Object.entries(properties).filter(([name]) => !covered.includes(name)));
    const main = Object.keys(others).filter((name) => required.includes(name) || MAIN_SETTINGS.includes(name));
    this.#settings = new Form("setting", { properties: others, required }, main, () => this.#settingsChanged());
    byId("settings").replaceChildren(...this.#settings.nodes);
    byId("setting-tools")?.after(this.#exampleTool);
    this.#input.oninput = onChange;
    this.#showMessages([], { text: "", files: [] });
  }

  show(text) {
    const values = fieldValues(this.#fields, parse(text));
    const { answered } = this.#stored;
    const repeats = answered && same(values.messages, answered.slice(0, -1));
    const messages = repeats ? answered : (values.messages ?? []);
    const prompt = values[this.#promptField] ?? "";
    if (!Array.isArray(messages)) throw new Problem("messages is not a list.");
    if (typeof prompt !== "string") throw new Problem(`${this.#promptField} is not text.`);
    messages.forEach(toDraft); // It throws before anything is changed.
    const files = this.#fileFields.flatMap((name) => values[name] ?? []);

    const isShown = same(messages, this.#messages()) && !prompt && !files.length;
    if (!isShown) this.#showMessages(messages, { text: prompt, files });
    this.#settings.fill(values);
    this.#showSettings();
  }

  #showMessages(messages, added) {
    if (this.isAnswering) throw new Problem("The messages were edited while a reply arrives. Wait for it, or stop it.");
    const answered = messages.findLastIndex((message) => !Object.hasOwn(TYPED_ROLES, message.role)) + 1;
    const typedAs = (role) => messages.slice(answered).filter((message) => message.role === role);

    this.#results.ask(callsOf(messages[answered - 1]), typedAs("tool"));
    this.#history = messages.slice(0, answered);
    this.#transcript.replaceChildren(...this.#history.map(messageNode));
    this.#setDraft(joinDrafts([...typedAs("user").map(toDraft), added]));
  }

  /** Two frames later, since the actions, which may cover the page's foot, have their new height only then. */
  async revealLastTurn() {
    await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    this.#transcript.lastChild?.scrollIntoView({ block: "nearest" });
  }

  /** After a reply, and until more is typed, it is the request that drew the reply. */
  text() {
    const messages = this.#messages();
    const body = this.#settings.body();
    body.inputs.messages = same(messages, this.#stored.answered) ? messages.slice(0, -1) : messages;
    return pretty(body);
  }

  /** Nothing said, and only the settings that the handler requires. */
  emptyText() {
    const kept = Object.entries(this.#settings.body().inputs).filter(([name]) => this.#required.includes(name));
    return pretty({ inputs: { ...Object.fromEntries(kept), messages: [] } });
  }

  check() {
    this.#results.check();
    if (!this.#typed().length) throw new Problem("Write a message first.", this.#input);
    this.#settings.check();
  }

  take(files, target) {
    const aimed = this.#attachments.node.contains(target);
    if (aimed || files.every(this.#attachments.suits)) return this.#attachments.take(files);
    return this.#settings.take(files, target);
  }

  /** Move what was typed into the conversation. The result shows the model's turn as it arrives. */
  begin() {
    const draft = this.#draft();
    const typed = this.#typed();
    this.#history.push(...typed);
    this.#setDraft({ text: "", files: [] });
    if (document.activeElement.matches(".result")) this.#input.focus(); // That box is about to go.
    this.#results.ask([]);
    const asked = typed.map(messageNode);
    const streamed = arriving();
    const turn = turnNode("assistant", streamed.node);
    this.#transcript.querySelector(".unanswered")?.remove();
    this.#transcript.append(...asked, turn);
    turn.scrollIntoView({ block: "nearest" });
    this.isAnswering = true;
    this.#onChange();
    return {
      add: (piece) => following(turn, () => streamed.add(piece)),
      end: (outcome) => {
        this.isAnswering = false;
        const said = replyMessage(outcome);
        following(turn, () => {
          streamed.node.replaceWith(...outcomeNodes(outcome, { brief: true }));
          if (said === null) this.#takeBack(draft, asked, turn);
          else this.#keep(said);
        });
        this.#onChange();
      },
    };
  }

  #keep(message) {
    this.#history.push(message);
    this.#stored.answered = [...this.#history];
    this.#results.ask(callsOf(message));
    const isIdle = document.activeElement.matches("#message, #send") && isBlank(this.#draft());
    if (isIdle) this.#results.focus();
  }

  /** A turn that came to nothing leaves the conversation, and its messages go back to where they were typed. */
  #takeBack(draft, asked, turn) {
    const results = this.#history.splice(-asked.length).filter((message) => message.role === "tool");
    this.#results.ask(callsOf(this.#history.at(-1)), results);
    asked.forEach((node) => node.remove());
    turn.classList.add("unanswered");
    turn.append(notice("Your message is back in the box below.", "plain"));
    this.#setDraft(joinDrafts([draft, this.#draft()]));
  }

  #settingsChanged() {
    this.#showSettings();
    this.#onChange();
  }

  /** Those in force are named beside the message, since their controls may be folded or far away. */
  #showSettings() {
    const { inputs, parameters } = this.#settings.body();
    const chips = Object.keys({ ...inputs, ...parameters }).map((name) => button(name, () => goToSetting(name)));
    byId("in-force").replaceChildren(element("small", {}, "In force"), ...chips);
    byId("in-force").hidden = !chips.length;
    this.#exampleTool.hidden = "tools" in inputs;
  }

  #declareExampleTool() {
    this.#settings.fill({ ...fieldValues(this.#fields, this.#settings.body()), tools: [EXAMPLE_TOOL] });
    byId("setting-tools").focus();
    this.#settingsChanged();
  }

  #typed() {
    const draft = this.#draft();
    const results = this.#results.messages();
    return isBlank(draft) ? results : [...results, toMessage(draft)];
  }

  #messages() {
    return [...this.#history, ...this.#typed()];
  }

  #draft() {
    return { text: this.#input.value, files: this.#attachments.get() ?? [] };
  }

  #setDraft({ text, files }) {
    if (this.#input.value !== text) this.#input.value = text;
    this.#attachments.set(files);
  }
}

function goToSetting(name) {
  const control = byId(`setting-${name}`);
  reveal(control.closest(".field"));
  control.focus();
}

export function turnNode(role, ...children) {
  const speaker = element("h3", {}, Object.hasOwn(SPEAKERS, role) ? SPEAKERS[role] : role);
  const className = Object.hasOwn(TYPED_ROLES, role) ? TYPED_ROLES[role] : "turn";
  return element("div", { className }, speaker, ...children);
}

function messageNode(message) {
  const { text, files } = toDraft(message);
  if (message.role === "assistant") {
    const speech = speechNodes(message.reasoning_content, text, callsOf(message));
    return turnNode(message.role, ...files.map(fileFigure), ...speech);
  }
  const words = text && element("p", { className: "said", dir: "auto" }, text);
  return turnNode(message.role, ...files.map(fileFigure), words);
}
