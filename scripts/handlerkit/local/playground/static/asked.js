// What a request asked, item by item. A reply points into it, with offsets and indexes.

import { fileName, fileType } from "./files.js";
import { isObject, parse } from "./json.js";
import { sentValues } from "./schema.js";

/** `fields` are the handler's, and empty if it declares none. */
export function askedIn(text, fields) {
  const body = parse(text);
  const { inputs, parameters, ...top } = isObject(body) ? body : {};
  const isBatch = Array.isArray(inputs) && inputs.length > 0;
  const items = (isBatch ? inputs : [inputs]).map((item) => {
    const own = isObject(item) ? item : { inputs: item };
    const values = sentValues(fields, [top, own, isObject(parameters) ? parameters : {}]);
    return {
      values,
      gist: gistOf(own),
      mostTokens: values.max_new_tokens ?? fields.max_new_tokens?.default,
      tagsText: "aggregation_strategy" in fields,
    };
  });
  return { isBatch, items };
}

function gistOf(item) {
  const texts = Object.values(item).filter((value) => typeof value === "string");
  return texts.map((text) => (fileType(text) ? fileName(text) : text)).join(" · ");
}
