// The results of the common tasks, each known by its shape alone. `asked` is what the request held, by field.

import { element, notice } from "./dom.js";
import { fileType } from "./files.js";
import { isFloat, isObject, spell, toNumber, typeOf } from "./json.js";
import { markedExcerpt, markedText, sourceOf } from "./marks.js";

export const MOST_ITEMS = 100;
const FIRST_VALUES = 8;

const isText = (value) => typeof value === "string";
const isNumber = (value) => typeOf(value) === "number";
const isListOf = (value, test) => Array.isArray(value) && value.length > 0 && value.every(test);
const hasOffsets = (value) => Number.isInteger(value?.start) && Number.isInteger(value?.end);
const scoreOf = (value) => [value?.score, value?.relevance_score].find(isNumber);
const textsIn = (asked) => Object.values(asked).filter((value) => isText(value) && !fileType(value));
const listsIn = (asked) => Object.values(asked).filter((value) => Array.isArray(value));

export const answer = (text, state = "") => element("p", { className: `answer ${state}`, dir: "auto" }, text);

export const leftOut = (count) => count > MOST_ITEMS && notice(`${count - MOST_ITEMS} more are in the JSON.`, "plain");

/** The nodes that show a value, or null for a shape that is not known. `key` is its name in the reply, if it has one. */
export function resultNodes(value, asked, key = null) {
  for (const shape of [entities, extracted, labels, phrases, documents, similarities, vector]) {
    const nodes = shape(value, asked, key);
    if (nodes) return nodes.filter(Boolean);
  }
  return null;
}

function entities(value, asked) {
  const labelOf = (entity) => entity.entity_group ?? entity.entity ?? entity.label;
  if (!isListOf(value, (entity) => hasOffsets(entity) && isText(labelOf(entity)))) return null;
  const spans = value.map((entity) => {
    const label = labelOf(entity);
    const words = entity.word ?? entity.text;
    const title = [label, spell(words), scoreText(scoreOf(entity))].filter(Boolean).join(" · ");
    return { start: entity.start, end: entity.end, words, label, title };
  });
  const source = sourceOf(spans, textsIn(asked));
  return source && [markedText(source, spans)];
}

function extracted(value, asked) {
  if (!hasOffsets(value) || !isText(value.answer)) return null;
  const { answer: words, start, end, score, warnings = [], ...others } = value;
  const source = words && sourceOf([{ start, end, words }], textsIn(asked));
  return [
    words ? answer(words) : notice("No answer", "plain"),
    source && markedExcerpt(source, value),
    notice(noteOf({ score: scoreText(score), ...others }), "plain"),
    ...[warnings].flat().map((warning) => notice(spell(warning))),
  ];
}

function labels(value) {
  const isLabel = (each) => isText(each?.label) && isNumber(each.score);
  const isLone = isLabel(value) && Object.keys(value).length === 2;
  const list = isLone ? [value] : value;
  if (!isListOf(list, isLabel)) return null;
  return rowNodes(list.map(({ label, score, ...others }) => ({ text: label, score, note: noteOf(others) })));
}

/** A transcript's. The last may have no end. */
function phrases(value) {
  const timesOf = (phrase) => phrase.timestamp ?? [phrase.start, phrase.end];
  const isTimed = (phrase) => isText(phrase?.text) && (Array.isArray(phrase.timestamp) || isFloat(phrase.start));
  if (!isListOf(value, isTimed)) return null;
  const span = (phrase) => timesOf(phrase).filter(isNumber).map(clock).join(" – ");
  const rows = value.map((phrase) => [span(phrase), phrase.text.trim()]);
  return [table(rows, "timed")];
}

/** Ranked, or cited. Each has its text, or its `index` in a list that the request held. */
function documents(value, asked, key) {
  if (key === "sources" && isListOf(value, isText)) return rowNodes(value.map((text) => ({ text })), "numbered");
  const isDocument = (each) => isObject(each) && (key === "sources" || isNumber(scoreOf(each)));
  if (!isListOf(value, isDocument)) return null;
  const sent = asked.documents ?? asked.texts ?? listsIn(asked)[0];
  const rows = value.map((each) => {
    const { text, score, relevance_score, ...others } = each;
    const found = [text, each.document, sent?.[each.index]].map((one) => one?.text ?? one).find(isText);
    if (text === undefined && !isNumber(each.document)) delete others.document;
    return { text: found, score: scoreOf(each), note: noteOf(others) };
  });
  return rows.every((row) => isText(row.text)) && rowNodes(rows, "numbered");
}

function similarities(value, asked, key) {
  if (!isListOf(value, isFloat) || key?.startsWith("embedding")) return null;
  const sentences = listsIn(asked).find((list) => list.length === value.length && list.every(isText));
  return sentences && rowNodes(sentences.map((text, index) => ({ text, score: value[index] })));
}

function vector(value) {
  if (!isListOf(value, isNumber) || value.length <= FIRST_VALUES || !value.some(isFloat)) return null;
  const numbers = value.map(toNumber);
  const norm = Math.sqrt(numbers.reduce((sum, number) => sum + number * number, 0));
  const size = element("strong", {}, `${numbers.length.toLocaleString("en")} dimensions`);
  const first = numbers.slice(0, FIRST_VALUES).map((number) => number.toFixed(4));
  const values = element("p", { className: "code" }, `${first.join(", ")}, …`);
  return [element("div", { className: "vector" }, size, element("small", {}, ` norm ${norm.toFixed(3)}`), values)];
}

/** Each row is `[heading, text]`. */
export function table(rows, className = "") {
  const body = element("tbody");
  for (const [heading, text] of rows) {
    body.append(element("tr", {}, element("th", { scope: "row" }, heading), element("td", { dir: "auto" }, text)));
  }
  return element("table", { className }, body);
}

/** The bars run from 0 to 1, or as far as the scores do if those are logits. */
function rowNodes(rows, className = "") {
  const shown = rows.slice(0, MOST_ITEMS);
  const scores = shown.map((row) => toNumber(row.score ?? 0));
  const range = { min: Math.min(0, ...scores), max: Math.max(1, ...scores) };
  const items = shown.map(({ text, score, note }, index) => {
    const words = element("p", { dir: "auto" }, text);
    const figure = isNumber(score) && element("data", {}, scoreText(score));
    const bar = figure && element("meter", { ...range, value: scores[index], ariaHidden: true });
    return element("li", {}, words, figure, bar, note && element("small", {}, note));
  });
  return [element("ol", { className: `rows ${className}` }, ...items), leftOut(rows.length)];
}

function scoreText(score) {
  if (!isNumber(score)) return "";
  const number = toNumber(score);
  const wouldReadZero = number !== 0 && Math.abs(number) < 0.0005;
  return wouldReadZero ? number.toExponential(1) : number.toFixed(3);
}

function noteOf(facts) {
  const said = Object.entries(facts).filter(([, value]) => value !== "");
  return said.map(([key, value]) => `${key} ${spell(value)}`).join(" · ");
}

/** Seconds as 1:02.5. */
function clock(seconds) {
  const tenths = Math.round(toNumber(seconds) * 10);
  const rest = ((tenths % 600) / 10).toFixed(1);
  return `${Math.floor(tenths / 600)}:${rest.padStart(4, "0")}`;
}
