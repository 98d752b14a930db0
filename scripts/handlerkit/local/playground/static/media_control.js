// A control that holds images or sound, from a picker, the microphone, a drop or a paste.

import { announce, button, element, reveal, say } from "./dom.js";
import { fileFigure, fileName, readFiles } from "./files.js";
import { recordButton } from "./recorder.js";

const NOUNS = { image: "an image", audio: "a sound" };

/** `kinds` holds "image", "audio" or both. With `many`, its value is a list. */
export function mediaControl(id, kinds, many, onChange) {
  let values = [];
  const noun = kinds.map((kind) => NOUNS[kind]).join(" or ");
  const accept = kinds.map((kind) => `${kind}/*`).join();
  const picker = element("input", { id, type: "file", accept, multiple: many, hidden: true });
  const choose = button(`Choose ${noun}`, () => picker.click(), { id: `${id}-choose` });
  const record = kinds.includes("audio") && recordButton(`${id}-record`, take, fail);
  const buttons = element("div", { className: "chips" }, choose, record, element("small", {}, "or drop or paste one"));
  const previews = element("div", { className: "previews" });
  const problem = element("p", { className: "help bad", role: "alert" });
  const node = element("div", { className: "drop", role: "group" }, previews, buttons, problem, picker);

  function set(value) {
    values = [value ?? []].flat();
    previews.replaceChildren(...values.map(figure));
    say(problem, null);
  }

  function figure(value, index) {
    const remove = () => {
      choose.focus();
      change(values.toSpliced(index, 1));
    };
    const shown = fileFigure(value);
    shown.lastChild.append(button("Remove", remove, { ariaLabel: `Remove ${fileName(value)}` }));
    return shown;
  }

  function change(value) {
    set(value);
    onChange();
  }

  function fail(error) {
    say(problem, error.message);
  }

  function add(labels) {
    change(many ? [...values, ...labels] : labels);
    announce(`Attached ${labels.map(fileName).join(" and ")}`);
    reveal(node);
  }

  function take(files) {
    return readFiles(many ? files : files.slice(0, 1), add).catch(fail);
  }

  picker.onchange = async () => {
    await take([...picker.files]);
    picker.value = "";
  };
  set();
  return {
    node,
    set,
    take,
    get: () => (many && values.length ? values : values[0]),
    suits: (file) => kinds.some((kind) => file.type.startsWith(kind)),
  };
}
