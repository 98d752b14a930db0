// Spans marked in the text that they came from. Their offsets count code points, as Python's do.

import { element } from "./dom.js";

const HUES = [250, 150, 30, 330, 195, 80, 290, 0];
const AROUND_AN_ANSWER = 300; // Characters of its context, on each side.

/**
 * Of `texts`, the one that `spans` point into, as a list of code points. Undefined if none is long enough.
 * A span has `start` and `end`, and may have the `words` that stand there.
 */
export function sourceOf(spans, texts) {
  const candidates = texts.map((text) => [...text]);
  const holdsAll = (characters) => spans.every(({ start, end }) => 0 <= start && start <= end && end <= characters.length);
  const agreeing = (characters) => spans.filter((span) => span.words === slice(characters, span.start, span.end)).length;
  return candidates.filter(holdsAll).sort((a, b) => agreeing(b) - agreeing(a) || b.length - a.length)[0];
}

const slice = (characters, start, end) => characters.slice(start, end).join("");

/** The whole text. Each span's `label` follows its last character, and where spans overlap the mark is deeper. */
export function markedText(characters, spans) {
  const labels = [...new Set(spans.map((span) => span.label))].sort();
  const starting = Map.groupBy(spans, (span) => span.start);
  const cuts = new Set([0, characters.length, ...spans.flatMap(({ start, end }) => [start, end])]);
  const edges = [...cuts].sort((a, b) => a - b);
  const node = element("p", { className: "answer marked", dir: "auto" });
  let open = [];
  for (const [index, end] of edges.slice(1).entries()) {
    const start = edges[index];
    open = [...open, ...(starting.get(start) ?? [])].filter((span) => span.end > start);
    const words = slice(characters, start, end);
    node.append(open.length ? markNode(words, open, end, labels) : words);
  }
  return node;
}

function markNode(words, spans, end, labels) {
  const ending = spans.filter((span) => span.end === end);
  const tags = ending.map((span) => element("small", {}, span.label));
  const title = spans.map((span) => span.title).join("\n");
  const mark = element("mark", { title, className: spans.length > 1 ? "overlap" : "" }, words, ...tags);
  mark.style.setProperty("--hue", HUES[labels.indexOf(spans.at(-1).label) % HUES.length]);
  return mark;
}

/** One span, with enough of a long text around it to judge it by. */
export function markedExcerpt(characters, { start, end }) {
  const from = Math.max(start - AROUND_AN_ANSWER, 0);
  const to = end + AROUND_AN_ANSWER;
  const before = (from > 0 ? "…" : "") + slice(characters, from, start);
  const after = slice(characters, end, to) + (to < characters.length ? "…" : "");
  const mark = element("mark", {}, slice(characters, start, end));
  return element("p", { className: "excerpt", dir: "auto" }, before, mark, after);
}
