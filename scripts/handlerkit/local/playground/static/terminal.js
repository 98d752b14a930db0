// The request as a curl command, for a POSIX shell.

import { announce, byId } from "./dom.js";
import { namesFiles, unfold } from "./files.js";

// Linux allows 128 KiB in one argument, and a character may take four bytes. A here-document has no limit.
const LONGEST_ARGUMENT = 30_000;

const quote = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

function curlCommand(body) {
  const lines = [`curl ${quote(`${location.origin}/`)}`, "-H 'Content-Type: application/json'"];
  if (!byId("key-row").hidden) lines.push('-H "Authorization: Bearer $API_KEY"');
  if (body.length > LONGEST_ARGUMENT) lines.push(`--data-binary @- <<'END_OF_BODY'\n${body}\nEND_OF_BODY\n`);
  else lines.push(`--data-raw ${quote(body)}`);
  return lines.join(" \\\n  ");
}

export function showCommand(text) {
  byId("curl").textContent = curlCommand(text);
  byId("shortened").hidden = !namesFiles(text);
}

export async function copyCommand(text) {
  const command = curlCommand(unfold(text));
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(command);
  } else {
    // Only localhost and HTTPS pages have the clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", command);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  announce("Copied");
  byId("copy").textContent = "Copied";
  setTimeout(() => (byId("copy").textContent = "Copy"), 1500);
}
