// A request as a form, made from the fields that a handler declares.

import { valueControl } from "./controls.js";
import { element, Problem, prose } from "./dom.js";
import { parse, pretty } from "./json.js";
import { mediaControl } from "./media_control.js";
import { fieldValues, isMedia, types } from "./schema.js";

export class Form {
  #controls = new Map();
  #folded = element("small");
  #fields;
  #main;

  /** The fields named in `main` stand up front, and go in `inputs`. The rest fold away, and go in `parameters`. */
  constructor(id, { properties, required }, main, onChange) {
    this.#fields = properties;
    this.#main = main;
    const changed = () => {
      this.#nameFolded();
      onChange();
    };
    const row = (name) => this.#row(`${id}-${name}`, name, required.includes(name), changed);
    const rows = main.map(row);
    const others = Object.keys(properties).filter((name) => !main.includes(name));
    const summary = element("summary", { id: `${id}s-summary` }, element("span", {}, "Parameters"), this.#folded);
    const options = element("div", { className: "options" }, ...others.map(row));
    const more = element("details", { id: `${id}s-more`, open: !main.length }, summary, options);
    this.nodes = others.length ? [...rows, more] : rows;
  }

  show(text) {
    this.fill(fieldValues(this.#fields, parse(text)));
  }

  text() {
    return pretty(this.body());
  }

  fill(values) {
    this.#controls.forEach((control, name) => control.set(values[name]));
    this.#nameFolded();
  }

  body() {
    const body = { inputs: {} };
    for (const [name, control] of this.#controls) {
      const value = control.get();
      if (value === undefined) continue;
      const place = this.#main.includes(name) ? "inputs" : "parameters";
      body[place] = { ...body[place], [name]: value };
    }
    return body;
  }

  check() {
    this.#controls.forEach((control, name) => control.check?.(name));
  }

  /** Files go to the control that they were dropped on, else to the first for their kind. */
  take(files, target) {
    const controls = [...this.#controls.values()].filter((control) => control.take);
    const aimedAt = controls.find((control) => control.node.contains(target));
    const control = aimedAt ?? controls.find((each) => each.suits(files[0]));
    if (!control) throw new Problem(`No field of this handler takes a file such as ${files[0].name}.`);
    return control.take(files);
  }

  /** A value that is out of sight still shapes the reply. */
  #nameFolded() {
    this.#folded.textContent = Object.keys(this.body().parameters ?? {}).join(", ");
  }

  #row(id, name, required, onChange) {
    const field = this.#fields[name];
    const control = isMedia(field)
      ? mediaControl(id, [field["x-media"]], types(field).includes("array"), onChange)
      : valueControl(id, field, onChange);
    this.#controls.set(name, control);
    const mark = required && element("small", {}, " required");
    const label = element("label", { id: `${id}-label`, htmlFor: id }, name, mark);
    const help = element("p", { id: `${id}-help`, className: "help" }, ...prose(field.description ?? ""));
    control.node.setAttribute("aria-labelledby", label.id);
    control.node.setAttribute("aria-describedby", [control.note?.id, help.id].join(" "));
    return element("div", { className: "field" }, label, control.node, control.note, help);
  }
}
