// JSON whose numbers keep their digits. JavaScript would round a 64-bit seed, and turn 1.0 into 1.

import { Problem } from "./dom.js";

function keepDigits(_key, value, context) {
  const altered = typeof value === "number" && context && String(value) !== context.source;
  return altered ? JSON.rawJSON(context.source) : value;
}

export function parse(text) {
  try {
    return JSON.parse(text, keepDigits);
  } catch (error) {
    throw new Problem(`Not valid JSON: ${error.message}`);
  }
}

/** The value, or undefined for text that is not JSON. */
export function parseIfJson(text) {
  try {
    return parse(text);
  } catch {
    return undefined;
  }
}

export const pretty = (value) => JSON.stringify(value, null, 2);

/** A string as it is, and anything else as JSON. */
export const spell = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

/** A value's type, by JSON Schema's names. */
export function typeOf(value) {
  if (value === null) return "null";
  if (Array.isArray(value)) return "array";
  if (JSON.isRawJSON?.(value)) return "number";
  return typeof value;
}

export const isObject = (value) => typeOf(value) === "object";

/** Whether it was written as a float, as 1.0 is. */
export const isFloat = (value) => typeOf(value) === "number" && /[.e]/i.test(spell(value));

export const toNumber = (value) => Number(spell(value));

export const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
