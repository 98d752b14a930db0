// What is said in a live call, turn by turn, as its words come.

import { turnNode } from "./chat.js";
import { announce, element, following, notice } from "./dom.js";
import { answer } from "./results.js";
import { callNode } from "./tools.js";

export class CallLog {
  #node;
  #open = new Map(); // The paragraphs of the unfinished turns, by id.

  constructor(node) {
    this.#node = node;
    node.replaceChildren();
  }

  /** The first piece opens the turn, and may be empty. */
  add(role, id, text = "") {
    following(this.#node, () => this.#paragraph(role, id).append(text));
  }

  /** `whole` replaces the pieces. A turn with no words leaves the log. */
  finish(role, id, whole) {
    following(this.#node, () => {
      const words = this.#paragraph(role, id);
      words.textContent = (whole ?? words.textContent).trim();
      words.classList.remove("waiting");
      if (words.textContent) announce(words.textContent);
      else words.parentNode.remove();
    });
    this.#open.delete(id);
  }

  /** A tool call, with a box for its result. */
  ask({ call_id: id, name, arguments: values }, onResult) {
    const input = element("input", { className: "code", required: true, ariaLabel: `Result of ${name}` });
    const form = element("form", { className: "buttons" }, input, element("button", {}, "Send result"));
    form.onsubmit = (event) => {
      event.preventDefault();
      onResult(input.value);
      form.replaceWith(turnNode("tool", element("p", { className: "said", dir: "auto" }, input.value)));
    };
    const call = callNode({ id, function: { name, arguments: values } });
    this.#append(element("div", { className: "turn" }, call, form));
    if (!document.activeElement.matches("input, textarea")) input.focus();
  }

  note(text, tone) {
    announce(text);
    return this.#append(notice(text, tone));
  }

  /** No result can be sent any more. */
  close() {
    for (const id of this.#open.keys()) this.finish(null, id);
    for (const form of this.#node.querySelectorAll("form")) form.remove();
  }

  #append(node) {
    this.#node.append(node);
    node.scrollIntoView({ block: "nearest" });
    return node;
  }

  #paragraph(role, id) {
    if (!this.#open.has(id)) {
      const words = role === "user" ? element("p", { className: "said waiting", dir: "auto" }) : answer("", "waiting");
      this.#node.append(turnNode(role, words));
      this.#open.set(id, words);
    }
    return this.#open.get(id);
  }
}
