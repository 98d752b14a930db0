// What a handler's declared fields say, and which of them a request body sets.

import { Problem } from "./dom.js";
import { fileType } from "./files.js";
import { isObject, typeOf } from "./json.js";

export const members = (field) => field.anyOf ?? [field];
export const types = (field) => members(field).map((member) => member.type);
export const isMedia = (field) => ["image", "audio"].includes(field["x-media"]);

/** The name of the first field that passes `test(field, name)`. */
export function findField(fields, test) {
  return Object.keys(fields).find((name) => test(fields[name], name));
}

export function fieldCalled(fields, key) {
  return findField(fields, (field, name) => name === key || field["x-aliases"]?.includes(key));
}

/** Whether a value has the field's type, down to its entries. */
export function matches(value, field) {
  return members(field).some((member) => {
    if (!member.type) return true;
    if (typeOf(value) !== member.type.replace("integer", "number")) return false;
    const entry = member.items ?? member.additionalProperties;
    return !entry || Object.values(value).every((each) => matches(each, entry));
  });
}

/** A body's values by field name, read as the handler reads them. Throws a Problem if fields cannot hold it all. */
export function fieldValues(fields, body) {
  if (!isObject(body)) throw new Problem('The body is not an object. Write it as {"inputs": ...}.');
  const { inputs, parameters, ...top } = body;
  if (Array.isArray(inputs)) throw new Problem("inputs is a list, so this is a batch, and the form holds one item.");
  if (!isObject(parameters ?? {})) throw new Problem("parameters is not an object.");
  const layers = [top, named(fields, inputs ?? {}), parameters ?? {}];
  const unknown = layers.flatMap(Object.keys).find((key) => !fieldCalled(fields, key));
  if (unknown !== undefined) {
    throw new Problem(`The handler declares no field "${unknown}", so the form has no place for it.`);
  }
  return sentValues(fields, layers);
}

/** A later layer wins. Within one, a field's own name wins, and then its aliases in their order. */
export function sentValues(fields, layers) {
  const values = {};
  for (const layer of layers) {
    for (const key of Object.keys(layer)) {
      const name = fieldCalled(fields, key) ?? key;
      const spellings = [name, ...(fields[name]?.["x-aliases"] ?? [])];
      const value = spellings.map((each) => layer[each] ?? null).find((each) => each !== null);
      if (value !== undefined) values[name] = value;
    }
  }
  return values;
}

function named(fields, inputs) {
  if (isObject(inputs)) return inputs;
  const isFile = Boolean(fileType(inputs));
  const bare = findField(fields, (field) => field["x-bare"] && isMedia(field) === isFile);
  if (!bare) throw new Problem("inputs is a bare value that no field stands for. Write it as an object of fields.");
  return { [bare]: inputs };
}

/** The fields that stand up front: the required ones, single files, and those that the examples put in `inputs`. */
export function mainFields({ properties, required }, examples) {
  const used = examples.flatMap((body) => namesInInputs(properties, body));
  return Object.keys(properties).filter((name) => {
    const field = properties[name];
    if (required.includes(name)) return true;
    if (isMedia(field) && types(field)[0] !== "array") return true;
    if (used.length) return used.includes(name) && !field["x-env"];
    return field["x-bare"];
  });
}

function namesInInputs(fields, body) {
  try {
    return Object.keys(fieldValues(fields, { inputs: body?.inputs }));
  } catch {
    return []; // A batch, for one.
  }
}
