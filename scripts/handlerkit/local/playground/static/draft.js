// The request being written, and the earlier ones that it replaced. They last as long as the tab, through page loads.

import { recallFiles } from "./files.js";

const MOST_EARLIER = 10;

export class Draft {
  text = null;
  answered = null; // The messages up to the model's last reply. `text` leaves that one out until something follows it.
  edited = false; // Whether it holds the user's own work, and not only an example.
  earlier = [];
  view = null; // The one that the user chose.
  #key;

  static async open(handlerName) {
    const draft = new Draft();
    draft.#key = `draft-v2:${handlerName}`;
    const saved = sessionStorage.getItem(draft.#key) ?? "{}";
    await recallFiles(saved);
    return Object.assign(draft, JSON.parse(saved));
  }

  edit(text) {
    Object.assign(this, { text, edited: true });
    this.save();
  }

  replace(text) {
    if (this.edited) this.earlier = [...this.earlier, this.#work()].slice(-MOST_EARLIER);
    Object.assign(this, { text, answered: null, edited: false });
    this.save();
  }

  /** Work that this displaces goes to the far end of the earlier ones, so that it too comes round again. */
  bringBack() {
    const { text, answered } = this.earlier.pop();
    if (this.edited) this.earlier.unshift(this.#work());
    this.answered = answered;
    this.edit(text);
  }

  #work() {
    return { text: this.text, answered: this.answered };
  }

  save() {
    try {
      sessionStorage.setItem(this.#key, JSON.stringify(this));
    } catch (error) {
      console.warn(`The request is too long to outlive a page load: ${error}`);
    }
  }
}
