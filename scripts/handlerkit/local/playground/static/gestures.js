// Keys, drops and pastes, wherever on the page they happen.

import { byId } from "./dom.js";

const carriesFiles = (transfer) => transfer.types.includes("Files");

export function listen({ onSend, onStop, onFiles }) {
  document.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") onStop();
    if (event.key === "Enter" && sends(event)) {
      event.preventDefault();
      onSend();
    }
  };
  // Browsers scroll only as far as the caret of a text area.
  document.onkeyup = (event) => {
    if (event.key === "Tab") event.target.scrollIntoView({ block: "nearest" });
  };
  // On a small screen the actions lie over the page, which must scroll clear of them.
  new ResizeObserver(([{ target }]) => {
    document.documentElement.style.setProperty("--actions-height", `${target.offsetHeight}px`);
  }).observe(byId("actions"));

  document.ondragover = (event) => {
    if (!carriesFiles(event.dataTransfer)) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondrop = (event) => {
    document.body.classList.remove("dragging");
    handOver(event, event.dataTransfer);
  };
  document.onpaste = (event) => {
    // A spreadsheet copies its cells both as text and as a picture.
    const isText = event.clipboardData.types.includes("text/plain") && event.target.matches("input, textarea");
    if (!isText) handOver(event, event.clipboardData);
  };

  function handOver(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    onFiles([...files], event.target);
  }
}

/** A touch keyboard has no Shift+Enter, so there Enter stays a line break. */
function sends(event) {
  if (event.ctrlKey || event.metaKey) return true;
  return event.target.matches("#message, .result") && !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
}
