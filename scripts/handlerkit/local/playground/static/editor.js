// A request as JSON text, which can hold anything.

import { byId, Problem } from "./dom.js";
import { fold, readFiles } from "./files.js";
import { parse } from "./json.js";

export class Editor {
  #node = byId("json");
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.#node.oninput = onChange;
    // Megabytes of base64 in a text area would stall the page.
    this.#node.onpaste = (event) => {
      const pasted = event.clipboardData.getData("text/plain");
      const folded = fold(pasted);
      if (folded === pasted) return;
      event.preventDefault();
      this.#insert(folded);
    };
  }

  show(text) {
    if (this.#node.value !== text) this.#node.value = text;
  }

  text() {
    return this.#node.value;
  }

  check() {
    try {
      parse(this.text());
    } catch (error) {
      throw new Problem(error.message, this.#node);
    }
  }

  take(files) {
    return readFiles(files, (labels) => this.#insert(labels.join('", "')));
  }

  #insert(text) {
    this.#node.setRangeText(text, this.#node.selectionStart, this.#node.selectionEnd, "end");
    this.#onChange();
  }
}
