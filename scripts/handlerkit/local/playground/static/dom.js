// Building the page. Strings only ever become text nodes, so nothing that a handler says is read as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

/** Show text in an element, or hide the element when there is none. */
export function say(node, text, className = node.className) {
  Object.assign(node, { textContent: text ?? "", hidden: !text, className });
}

/** Help text, with `backticks` set as code. */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

export function acceptDrops(node, onFiles) {
  node.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) node.classList.add("over");
  };
  node.ondragleave = () => node.classList.remove("over");
  node.ondrop = (event) => {
    node.classList.remove("over");
    if (event.dataTransfer.files.length) onFiles([...event.dataTransfer.files]);
  };
}

export const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
