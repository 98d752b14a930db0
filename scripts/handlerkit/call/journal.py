"""The journal beside `--out`, from which an interrupted run resumes. Every run rewrites the output from it.

Each line is one of these, and a later one overrules an earlier:

    {"format": 2, "target": ..., "digests": ..., "input": ...}    who answers, and from which file
    {"key": ..., "reply": ...}     filed under what was asked, so that the input may be edited between runs
    {"key": ..., "shown": false}   that reply has left the output, or with `true` is back

Format 1 has no digests, no input and no `shown`.
"""

import json
import os
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common.errors import require_format
from ..errors import Failure
from ..workspace.expected import why_unfinished
from ..workspace.outputs import JOURNAL_START, journal_of
from .target import Target

FORMAT = 2
_SCHEMA = """
CREATE TABLE replies (key TEXT PRIMARY KEY, start INTEGER, shown INTEGER DEFAULT 1, wanted INTEGER DEFAULT 0);
CREATE TABLE requests (fingerprint TEXT PRIMARY KEY, occurrences INTEGER);
"""


class Journal:
    """`add` is thread-safe. The other methods are for one thread, and see only the replies of earlier runs."""

    def __init__(self, out: Path) -> None:
        self._out, self._path = out, journal_of(out)
        self._header: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._file = self._path.open("a+b")
        self._index = sqlite3.connect("")  # In a temporary file, so that a run of any length needs the same memory.
        self._index.executescript(_SCHEMA)
        try:
            self._claim()
            self._read()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return self._count("1")

    def __contains__(self, key: str) -> bool:
        return bool(self._count("key = ?", key))

    def __getitem__(self, key: str) -> Any:
        [start] = self._index.execute("SELECT start FROM replies WHERE key = ?", [key]).fetchone()
        with self._lock:
            self._file.seek(start)
            return json.loads(self._file.readline())["reply"]

    def replies(self) -> Iterator[Any]:
        for (key,) in self._index.execute("SELECT key FROM replies"):
            yield self[key]

    def want(self, fingerprint: str) -> str:
        """The key for one of this run's requests. Equal ones are numbered, so that each gets its own sample."""
        row = self._index.execute("SELECT occurrences FROM requests WHERE fingerprint = ?", [fingerprint]).fetchone()
        occurrence = row[0] + 1 if row else 1
        self._index.execute("REPLACE INTO requests VALUES (?, ?)", [fingerprint, occurrence])
        key = f"{fingerprint}-{occurrence}"
        self._index.execute("UPDATE replies SET wanted = 1 WHERE key = ?", [key])
        return key

    def require_same_target(self, target: Target) -> None:
        digests = self._header.get("digests", {})
        changed = [part for part, digest in target.digests.items() if digests.get(part) != digest]
        label = self._header.get("target")
        if not len(self) or (label == target.label and not changed):
            return
        problem = f"{self._out} holds replies from {label}"
        if changed and "digests" not in self._header:
            problem += ", and the earlier handlerkit that wrote them did not record the weights and variables."
        elif label != target.label:
            problem += f", but this is {target.label}."
        else:
            problem += f", of which this has changed: {', '.join(changed)}."
        fix = "Add --restart to send every line again, or --resume to keep those replies."
        raise Failure(problem, fix, kind="stale")

    def require_same_input(self, source: str | None) -> None:
        """An edit leaves most of a file's requests. `source` is None for standard input, which may be anything."""
        dropped, kept = self._count("shown AND NOT wanted"), self._count("shown AND wanted")
        same_file = source is not None and self._header.get("input", source) == source
        if dropped > (max(kept, 1) if same_file else 0):
            problem = f"{self._out} holds {dropped:,} replies to requests that are not in this input."
            fix = "Choose another --out. To drop them, add --resume, which keeps the others, or --restart."
            raise Failure(problem, fix, kind="other-input")

    def clear(self) -> None:
        self._file.truncate(0)
        self._index.execute("DELETE FROM replies")
        self._header = {}

    def begin(self, target: Target, source: str | None) -> None:
        header = {"format": FORMAT, "target": target.label, "digests": target.digests, "input": source}
        if header != self._header:
            self._append(header)

    def add(self, key: str, reply: Any) -> None:
        self._append({"key": key, "reply": reply})

    def finish(self) -> None:
        """The output now holds the wanted replies, and no others."""
        for key, wanted in self._index.execute("SELECT key, wanted FROM replies WHERE shown != wanted"):
            self._append({"key": key, "shown": bool(wanted)})

    def close(self) -> None:
        with self._lock:
            self._file.close()
        self._index.close()

    def _count(self, condition: str, *values: str) -> int:
        return self._index.execute(f"SELECT count(*) FROM replies WHERE {condition}", values).fetchone()[0]

    def _claim(self) -> None:
        self._file.seek(0)
        if not JOURNAL_START.startswith(self._file.read(len(JOURNAL_START))):
            raise Failure(f"{self._path} exists, and is no journal.", "Choose another --out.", kind="not-ours")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = f"Another call is writing {self._out}."
                raise Failure(problem, "Wait for it, or choose another --out.") from None

    def _read(self) -> None:
        start = self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):  # The run was killed in mid-write.
                break
            with suppress(ValueError, LookupError, TypeError):  # A damaged line costs one request, sent again.
                self._note(json.loads(line), start)
            start += len(line)
        self._file.truncate(start)

    def _note(self, record: Any, start: int) -> None:
        if "format" in record:
            fix = "Upgrade handlerkit, or choose another --out."
            require_format(self._path, record["format"], FORMAT, fix, error=Failure)
            self._header = dict(record)
        elif "shown" in record:
            self._index.execute(
                "UPDATE replies SET shown = ? WHERE key = ?", [bool(record["shown"]), str(record["key"])]
            )
        elif not why_unfinished(record["reply"]):  # Format 1 holds those too.
            self._index.execute("REPLACE INTO replies (key, start) VALUES (?, ?)", [str(record["key"]), start])

    def _append(self, record: dict[str, Any]) -> None:
        with self._lock:
            self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()
