// A request as a conversation, for handlers that take `messages`. What is being typed is the request's last message.

import { byId, element, following, notice, Problem } from "./dom.js";
import { fileFigure } from "./files.js";
import { Form } from "./form.js";
import { parse, pretty } from "./json.js";
import { mediaControl } from "./media_control.js";
import { isBlank, joinDrafts, toDraft, toMessage } from "./messages.js";
import { answer, outcomeNodes, replyText } from "./reply.js";
import { fieldCalled, fieldValues, findField, isMedia, types } from "./schema.js";

const SPEAKERS = { user: "You", assistant: "Model" };

export const canChat = ({ properties }) => "messages" in properties && types(properties.messages).includes("array");

export class Chat {
  #transcript = byId("transcript");
  #input = byId("message");
  #history = [];
  #fields;
  #promptField; // This and the file fields would add to the last message, so the draft stands in for them.
  #fileFields = [];
  #attachments;
  #settings;
  #onChange;

  constructor({ properties, required }, onChange) {
    this.#fields = properties;
    this.#onChange = onChange;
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
    const main = Object.keys(others).filter((name) => required.includes(name) || name === "system_prompt");
    this.#settings = new Form("setting", { properties: others, required }, main, onChange);
    byId("settings").replaceChildren(...this.#settings.nodes);
    this.#input.oninput = onChange;
  }

  show(text) {
    const values = fieldValues(this.#fields, parse(text));
    const messages = values.messages ?? [];
    const prompt = values[this.#promptField] ?? "";
    if (!Array.isArray(messages)) throw new Problem("messages is not a list.");
    if (typeof prompt !== "string") throw new Problem(`${this.#promptField} is not text.`);
    const drafts = messages.map(toDraft);
    const files = this.#fileFields.flatMap((name) => values[name] ?? []);
    const answered = messages.findLastIndex((message) => message.role !== "user") + 1;

    this.#history = messages.slice(0, answered);
    this.#transcript.replaceChildren(...this.#history.map(messageNode));
    this.#setDraft(joinDrafts([...drafts.slice(answered), { text: prompt, files }]));
    this.#settings.fill(values);
  }

  text() {
    const draft = this.#draft();
    if (isBlank(draft)) return this.#withMessages(this.#history);
    return this.#withMessages([...this.#history, toMessage(draft)]);
  }

  /** The request with the same settings, and nothing said. */
  emptyText() {
    return this.#withMessages([]);
  }

  check() {
    if (isBlank(this.#draft())) throw new Problem("Write a message first.", this.#input);
    this.#settings.check();
  }

  take(files, target) {
    const aimed = this.#attachments.node.contains(target);
    if (aimed || files.every(this.#attachments.suits)) return this.#attachments.take(files);
    return this.#settings.take(files, target);
  }

  /** Move the draft into the conversation. The result shows the model's turn as it arrives. */
  begin() {
    const draft = this.#draft();
    this.#history.push(toMessage(draft));
    this.#setDraft({ text: "", files: [] });
    const asked = messageNode(this.#history.at(-1));
    const streamed = answer("", "waiting");
    const turn = turnNode("assistant", streamed);
    this.#transcript.querySelector(".unanswered")?.remove();
    this.#transcript.append(asked, turn);
    turn.scrollIntoView({ block: "nearest" });
    return {
      add: (text) => following(turn, () => streamed.append(text)),
      end: (outcome) => {
        const said = outcome.error ? null : replyText(outcome);
        following(turn, () => {
          streamed.replaceWith(...outcomeNodes(outcome, { brief: true }));
          if (said === null) this.#takeBack(draft, asked, turn);
          else this.#history.push({ role: "assistant", content: said });
        });
        this.#onChange();
      },
    };
  }

  /** A turn that came to nothing leaves the conversation, and its message goes back to where it was typed. */
  #takeBack(draft, asked, turn) {
    this.#history.pop();
    asked.remove();
    turn.classList.add("unanswered");
    turn.append(notice("Your message is back in the box below.", "plain"));
    this.#setDraft(joinDrafts([draft, this.#draft()]));
  }

  #withMessages(messages) {
    const body = this.#settings.body();
    body.inputs.messages = messages;
    return pretty(body);
  }

  #draft() {
    return { text: this.#input.value, files: this.#attachments.get() ?? [] };
  }

  #setDraft({ text, files }) {
    if (this.#input.value !== text) this.#input.value = text;
    this.#attachments.set(files);
  }
}

function turnNode(role, ...children) {
  const speaker = element("h3", {}, Object.hasOwn(SPEAKERS, role) ? SPEAKERS[role] : role);
  return element("div", { className: role === "user" ? "turn mine" : "turn" }, speaker, ...children);
}

function messageNode(message) {
  const { text, files } = toDraft(message);
  if (message.role === "assistant") return turnNode(message.role, ...files.map(fileFigure), answer(text));
  const words = text && element("p", { className: "said", dir: "auto" }, text);
  return turnNode(message.role, ...files.map(fileFigure), words);
}
