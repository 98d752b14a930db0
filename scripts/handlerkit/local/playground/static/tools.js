// Tool calls: showing them, and the boxes in which the user types their results.

import { element, Problem } from "./dom.js";
import { isObject, spell } from "./json.js";

export const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "The current weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

/** Those of a reply or a message. None, unless they are in OpenAI's form. */
export function callsOf(message) {
  const calls = message?.tool_calls;
  return Array.isArray(calls) && calls.every((call) => isObject(call?.function)) ? calls : [];
}

const signature = (call) => `${spell(call.function.name)}(${spell(call.function.arguments)})`;

export function callNode(call) {
  const title = element("small", {}, `Tool call ${spell(call.id)}`);
  return element("div", { className: "call" }, title, element("pre", {}, signature(call)));
}

/** A box for each call that awaits its result. */
export class Results {
  #node;
  #boxes = [];
  #onChange;

  constructor(node, onChange) {
    this.#node = node;
    this.#onChange = onChange;
  }

  /** `typed` are the tool's messages so far. Throws a Problem for one that no box can hold. */
  ask(calls, typed = []) {
    const unplaced = new Set(typed);
    const boxes = calls.map((call, index) => {
      const message = [...unplaced].find((each) => each.tool_call_id === call.id && typeof each.content === "string");
      unplaced.delete(message);
      const properties = { id: `result-${index}`, className: "code result", value: message?.content ?? "" };
      return { call, input: element("textarea", { ...properties, spellcheck: false, oninput: this.#onChange }) };
    });
    if (unplaced.size) throw new Problem("A tool's message is not the text result of a call in the turn before it.");
    this.#boxes = boxes;
    this.#node.replaceChildren(...boxes.map(boxNode));
  }

  messages() {
    const filled = this.#boxes.filter(({ input }) => input.value);
    return filled.map(({ call, input }) => ({ role: "tool", tool_call_id: call.id, content: input.value }));
  }

  check() {
    const empty = this.#boxes.find(({ input }) => !input.value);
    if (empty) throw new Problem(`Type the result of ${spell(empty.call.function.name)} first.`, empty.input);
  }

  focus() {
    this.#boxes[0]?.input.focus();
  }
}

function boxNode({ call, input }) {
  const label = element("label", { htmlFor: input.id }, `Result of ${signature(call)}`);
  return element("div", { className: "field" }, label, input);
}
