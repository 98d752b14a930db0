// The request card: one request, which the chat, the form and the JSON editor each show and write.
// A view has `show(text)`, `text()`, `check()` and `take(files, target)`, and throws a Problem when it cannot.

import { canChat, Chat } from "./chat.js";
import { button, byId, element, keepingPlace, Problem, reveal, say } from "./dom.js";
import { Editor } from "./editor.js";
import { fold } from "./files.js";
import { Form } from "./form.js";
import { pretty } from "./json.js";
import { mainFields } from "./schema.js";

const VIEWS = ["chat", "form", "json"];

export class RequestCard {
  fields = {}; // The handler's, by name.
  #views = {};
  #shown = "json";
  #examples = new Map(); // By button, its request.
  #builtFrom;
  #draft;
  #onChange;
  #finishAttaching;
  #stop;
  #editedOutsideChat = false;

  /** `finishAttaching` waits for the files that are on their way into a view. `stop` ends the reply under way. */
  constructor(draft, { onChange, finishAttaching, stop }) {
    this.#draft = draft;
    this.#onChange = onChange;
    this.#finishAttaching = finishAttaching;
    this.#stop = stop;
    this.#views.json = new Editor(this.#edited);
    for (const name of VIEWS) byId(`show-${name}`).onclick = () => this.#choose(name);
    byId("new-chat").onclick = async () => {
      await this.#replace(() => draft.replace(this.#views.chat.emptyText()));
      byId("message").focus();
    };
    byId("bring-back").onclick = async () => {
      await this.#replace(() => draft.bringBack());
      if (byId("bring-back").hidden) byId("request-content").focus();
    };
  }

  get view() {
    return this.#views[this.#shown];
  }

  get chatting() {
    return this.#shown === "chat";
  }

  get text() {
    return this.#draft.text;
  }

  /** Follow the handler's fields and examples. After most edits they are the same, and nothing is touched. */
  build({ interface: declared, examples }) {
    const builtFrom = JSON.stringify([declared?.request, examples]);
    if (builtFrom === this.#builtFrom) return;
    this.#builtFrom = builtFrom;
    keepingPlace(() => {
      const bodies = examples.map(([, body]) => body);
      this.#buildViews(declared?.request, bodies);
      this.#buildExamples(examples);
      const [first] = this.#examples.values();
      const untouched = !this.#draft.edited && !this.#draft.earlier.length;
      const isExample = [...this.#examples.values()].includes(this.text);
      if (untouched && !isExample) this.#draft.replace(first ?? pretty({ inputs: declared ? {} : "" }));
      this.#show();
    });
  }

  /** Do `action`. If it meets a Problem, show that and give false. */
  async attempt(action) {
    say(byId("problem"), null);
    try {
      await action();
      return true;
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      say(byId("problem"), error.message);
      if (error.node) reveal(error.node);
      error.node?.focus();
      return false;
    }
  }

  #buildViews(schema, examples) {
    const form = schema && new Form("field", schema, mainFields(schema, examples), this.#edited);
    const chat = schema && canChat(schema) && new Chat(schema, this.#draft, this.#chatChanged);
    this.fields = schema?.properties ?? {};
    Object.assign(this.#views, { form, chat });
    byId("fields").replaceChildren(...(form?.nodes ?? []));
    byId("views").hidden = !form;
    byId("show-chat").hidden = !chat;
  }

  #buildExamples(examples) {
    this.#examples.clear();
    for (const [name, body] of examples) {
      const text = fold(pretty(body));
      const label = name.replace(/^\d+[-_]/, "").replace(/[-_]/g, " ");
      const chip = button(label, () => this.#replace(() => this.#draft.replace(text)), { id: `example-${name}` });
      this.#examples.set(chip, text);
    }
    const title = examples.length ? [element("small", {}, "Examples")] : [];
    byId("examples").replaceChildren(...title, ...this.#examples.keys());
  }

  #edited = () => {
    this.#editedOutsideChat = !this.chatting;
    this.#draft.edit(this.view.text());
    this.#changed();
  };

  /** A reply goes on arriving behind another view, and must not undo what was edited there. */
  #chatChanged = () => {
    if (this.chatting) return this.#edited();
    if (this.#editedOutsideChat) return this.#draft.save();
    this.#draft.edit(this.#views.chat.text());
    this.#showIn(this.#shown);
  };

  #changed() {
    this.#examples.forEach((text, chip) => (chip.ariaPressed = text === this.text));
    byId("bring-back").hidden = !this.#draft.earlier.length;
    say(byId("problem"), null);
    this.#onChange();
  }

  async #replace(change) {
    await this.#finishAttaching();
    if (this.#views.chat?.isAnswering) await this.#stop();
    change();
    this.#show();
  }

  async #choose(name) {
    if (name === this.#shown) return;
    await this.#finishAttaching();
    await this.attempt(() => {
      this.#showIn(name);
      this.#draft.view = name;
      this.#draft.save();
    });
  }

  /** In the view that the user chose, or the next that can hold the request. The editor always can. */
  #show() {
    const from = Math.max(VIEWS.indexOf(this.#draft.view), 0);
    for (const name of VIEWS.slice(from).filter((each) => this.#views[each])) {
      try {
        return this.#showIn(name);
      } catch (error) {
        if (!(error instanceof Problem)) throw error;
      }
    }
  }

  #showIn(name) {
    this.#views[name].show(this.text);
    this.#shown = name;
    for (const each of VIEWS) byId(`show-${each}`).ariaPressed = each === name;
    for (const part of document.querySelectorAll("[data-views]")) part.hidden = !part.dataset.views.includes(name);
    document.body.dataset.view = name;
    if (this.chatting) {
      this.#editedOutsideChat = false;
      this.view.revealLastTurn();
    }
    this.#changed();
  }
}
