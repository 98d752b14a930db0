// A form made from the fields that a handler declares.

import { element, isObject, prose } from "./dom.js";
import { mediaControl, preview } from "./media.js";

const types = (field) => (field.anyOf ?? [field]).map((each) => each.type);
const isMedia = (field) => ["image", "audio"].includes(field["x-media"]);

export class Form {
  constructor(schema, examples, onChange) {
    this.fields = schema.properties;
    this.controls = new Map();
    // Up front stands what the examples put in `inputs`. The rest is folded away, and sent as `parameters`.
    const used = examples.flatMap((body) => Object.keys(this.#values({ inputs: body?.inputs }) ?? {}));
    this.main = Object.keys(this.fields).filter((name) => {
      const field = this.fields[name];
      const central = (isMedia(field) && types(field)[0] !== "array") || (field["x-bare"] && !used.length);
      return schema.required.includes(name) || central || (used.includes(name) && !field["x-env"]);
    });
    const changed = () => {
      this.#nameFolded();
      onChange();
    };
    const row = (name) => this.#row(name, schema.required.includes(name), changed);
    const others = Object.keys(this.fields).filter((name) => !this.main.includes(name));
    const options = element("div", { className: "options" }, ...others.map(row));
    this.folded = element("small");
    const summary = element("summary", {}, element("span", {}, "Parameters"), this.folded);
    const more = element("details", { hidden: !others.length, open: !this.main.length }, summary, options);
    this.nodes = [...this.main.map(row), more];
  }

  /** Show a request body. False, with nothing changed, if the form cannot hold all of it. */
  fill(body) {
    const values = this.#values(body);
    if (values) this.controls.forEach((control, name) => control.set(values[name]));
    this.#nameFolded();
    return Boolean(values);
  }

  body() {
    const body = { inputs: {} };
    for (const name of Object.keys(this.fields)) {
      const value = this.controls.get(name).get();
      if (value !== undefined) (this.main.includes(name) ? body.inputs : (body.parameters ??= {}))[name] = value;
    }
    return body;
  }

  /** A value that is out of sight still shapes the reply. */
  #nameFolded() {
    this.folded.textContent = Object.keys(this.body().parameters ?? {}).join(", ");
  }

  #values(body) {
    if (!isObject(body) || Array.isArray(body.inputs) || !isObject(body.parameters ?? {})) return null;
    const { inputs, parameters, ...top } = body;
    const bare = isObject(inputs ?? {}) ? null : this.#bareName(inputs);
    if (bare === undefined) return null;
    const values = {};
    for (const layer of [top, bare ? { [bare]: inputs } : inputs, parameters]) {
      for (const [key, value] of Object.entries(layer ?? {})) {
        const name = this.#find((field, name) => name === key || field["x-aliases"]?.includes(key));
        if (!name) return null;
        if (value !== null) values[name] = value;
      }
    }
    return values;
  }

  #bareName(value) {
    return this.#find((field) => field["x-bare"] && isMedia(field) === Boolean(preview(value)));
  }

  #find(test) {
    return Object.keys(this.fields).find((name) => test(this.fields[name], name));
  }

  #row(name, required, onChange) {
    const field = this.fields[name];
    const id = `field-${name}`;
    const control = isMedia(field)
      ? mediaControl(id, field["x-media"], types(field).includes("array"), onChange)
      : typedControl(id, field, onChange);
    this.controls.set(name, control);
    const label = element("label", { htmlFor: id }, name, required && element("small", {}, "required"));
    const help = field.description && element("p", { className: "help" }, ...prose(field.description));
    return element("div", { className: "field" }, label, control.node, help);
  }
}

/** An empty control means that the field is left out, so its default stands as the placeholder. */
function typedControl(id, field, oninput) {
  const [type] = types(field);
  const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));
  const placeholder = asText(field.default);
  const choices = type === "boolean" ? [true, false] : field.enum;
  let node;
  if (choices) {
    const unset = new Option(placeholder ? `default (${placeholder})` : "default", "");
    node = element("select", { id, oninput }, unset, ...choices.map((choice) => new Option(choice)));
  } else if (type === "integer" || type === "number") {
    node = element("input", { id, oninput, placeholder, inputMode: "decimal", autocomplete: "off" });
  } else {
    node = element("textarea", { id, oninput, placeholder, dir: "auto", className: type === "string" ? "" : "code" });
  }

  let given; // Kept as it came until it is edited: text alone cannot tell "" from unset, or a list from its spelling.
  return {
    node,
    set(value) {
      node.value = asText(value);
      given = { value, text: node.value };
    },
    get: () => (node.value === given?.text ? given.value : read(node.value, types(field))),
  };
}

/** What cannot be read goes as it was typed, since the handler's own refusal is the best explanation. */
function read(text, kinds) {
  if (text === "") return undefined;
  try {
    const value = JSON.parse(text);
    if (!kinds.includes("string")) return Number.isInteger(value) && !Number.isSafeInteger(value) ? text : value;
    return kinds.includes(Array.isArray(value) ? "array" : isObject(value) && "object") ? value : text;
  } catch {
    return text;
  }
}
