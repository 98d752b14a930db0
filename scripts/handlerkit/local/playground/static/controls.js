// The controls for fields that are chosen or typed. An empty one leaves its field out, and shows the default.

import { element, Problem, say } from "./dom.js";
import { parse, parseIfJson, pretty, spell, typeOf } from "./json.js";
import { matches, members, types } from "./schema.js";

const CONTAINERS = { array: "a list", object: "an object" };

export function valueControl(id, field, onChange) {
  const choices = members(field).map((member) => (member.type === "boolean" ? [true, false] : member.enum));
  if (choices.every(Boolean)) return choiceControl(id, field, choices.flat(), onChange);
  return textControl(id, field, onChange);
}

function choiceControl(id, field, declared, oninput) {
  const node = element("select", { id, oninput });
  const unset = "default" in field ? `default (${spell(field.default)})` : "default";
  let choices = [];
  return {
    node,
    get: () => choices[node.selectedIndex],
    set(value) {
      // A spelling that only the handler knows, such as "off", is offered too: what is shown is what is sent.
      choices = [...new Set([undefined, ...declared, value])];
      const labels = [unset, ...choices.slice(1).map(spell)];
      node.replaceChildren(...labels.map((label) => new Option(label)));
      node.selectedIndex = choices.indexOf(value);
    },
  };
}

function textControl(id, field, onChange) {
  const input = textInput(id, field);
  const note = element("p", { id: `${id}-note`, className: "help", hidden: true });
  let value; // As it was given, until it is edited: text alone cannot tell "" from unset, or a list from its spelling.

  function show(next) {
    value = next;
    const container = types(field).includes("string") && CONTAINERS[typeOf(value)];
    say(note, container ? `Sent as ${container}.` : null, "help");
    input.ariaInvalid = null;
  }

  input.oninput = () => {
    show(read(input.value, field));
    onChange();
  };
  return {
    node: input,
    note,
    get: () => value,
    set(given) {
      input.value = written(given);
      show(given);
    },
    check(name) {
      if (typeof value !== "string" || !needsJson(field)) return;
      try {
        parse(value);
      } catch (error) {
        say(note, error.message, "help bad");
        input.ariaInvalid = true;
        throw new Problem(`${name}: ${error.message}`, input);
      }
    },
  };
}

function textInput(id, field) {
  const placeholder = spell(field.default);
  if (types(field).every((type) => type === "integer" || type === "number")) {
    return element("input", { id, placeholder, autocomplete: "off" });
  }
  if (types(field).includes("string")) return element("textarea", { id, placeholder, dir: "auto" });
  return element("textarea", { id, placeholder, className: "code", spellcheck: false });
}

/** A list of choices is the exception, since handlers also read `text,audio`. */
function needsJson(field) {
  return members(field).every((member) => member.type in CONTAINERS && !member.items?.enum);
}

function written(value) {
  const line = spell(value);
  return typeof value === "string" || line.length <= 60 ? line : pretty(value);
}

/** What cannot be read goes as it was typed, since the handler's own refusal is the best explanation. */
function read(text, field) {
  if (text === "") return undefined;
  const value = parseIfJson(text);
  if (value === undefined) return text;
  if (!types(field).includes("string")) return value;
  return typeOf(value) in CONTAINERS && matches(value, field) ? value : text;
}
