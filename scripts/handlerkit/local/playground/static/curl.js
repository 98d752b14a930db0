// The curl command for a request, for a POSIX shell.

// Linux allows 128 KiB in one argument, and a character may take four bytes. A here-document has no limit.
const LONGEST_ARGUMENT = 30_000;

const quote = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

export function curlCommand(url, body) {
  const start = `curl ${quote(url)} \\\n  -H 'Content-Type: application/json' \\\n`;
  return body.length > LONGEST_ARGUMENT
    ? `${start}  --data-binary @- <<'END_OF_BODY'\n${body}\nEND_OF_BODY\n`
    : `${start}  --data-raw ${quote(body)}`;
}
