// Building the page. Strings only ever become text nodes, so nothing that a handler says is read as markup.

export const byId = (id) => document.getElementById(id);

/** A child that is false, null or empty is left out. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick, more = {}) => element("button", { type: "button", onclick, ...more }, label);

export const notice = (text, tone = "") => element("p", { className: `notice ${tone}` }, text);

/** Show text in an element, or hide the element when there is none. */
export function say(node, text, className = node.className) {
  const shown = text ?? "";
  if (node.textContent !== shown) node.textContent = shown; // A screen reader would repeat it.
  Object.assign(node, { hidden: !shown, className });
}

/** Tell a screen reader of something that happened away from the focus. */
export function announce(text) {
  byId("announcer").replaceChildren(element("p", {}, text));
}

/** Help text, with `backticks` set as code. */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

/** Bring an element into sight, even from under a folded heading. */
export function reveal(node) {
  node.closest("details")?.setAttribute("open", "");
  node.scrollIntoView({ block: "nearest" });
}

/** Make a change that lengthens `node`, and follow its end, unless the reader has scrolled away from it. */
export function following(node, change) {
  const { left, width, bottom } = node.getBoundingClientRect();
  const endInSight = node.contains(document.elementFromPoint(left + width / 2, bottom - 4));
  change();
  if (!endInSight) return;
  const end = node.appendChild(element("div", { className: "end" }));
  end.scrollIntoView({ block: "nearest" });
  end.remove();
}

/** Make a change that builds the controls anew, and leave the user's caret and unfolded headings as they were. */
export function keepingPlace(change) {
  const focused = document.activeElement;
  const unfolded = [...document.querySelectorAll("details[id][open]")];
  change();
  for (const { id } of unfolded) byId(id)?.setAttribute("open", "");
  const twin = byId(focused.id);
  if (!twin || twin === focused) return;
  twin.focus({ preventScroll: true });
  if (twin.setSelectionRange && focused.setSelectionRange) {
    twin.value = focused.value;
    twin.setSelectionRange(focused.selectionStart, focused.selectionEnd);
  }
}

/** Something that the user can put right, in the control `node` if one is given. */
export class Problem extends Error {
  constructor(message, node = null) {
    super(message);
    this.node = node;
  }
}
