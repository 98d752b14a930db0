"""The record beside `--out`, from which an interrupted run goes on.

A header, then one line for each reply as it arrives. Replies are filed under what was asked, not under a line number,
so the input may be edited between runs. The output file is only a view of this, and every run writes it again.
"""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, Literal, Self

from ..common.errors import require_format
from ..errors import Failure
from .on_disk import DiskIndex
from .out_file import has_content

FORMAT = 1


class Journal:
    """`earlier` says what to do with the replies of an earlier run. Unset: keep them if `target` is the same."""

    def __init__(self, out: Path, target: str, earlier: Literal["keep", "drop"] | None = None) -> None:
        self.path = out.with_name(f"{out.name}.journal")
        self._offsets = DiskIndex()
        self._lock = threading.Lock()
        # Deleting the output is the natural way to start again.
        fresh = earlier == "drop" or not out.exists()
        if not fresh and has_content(out) and not has_content(self.path):
            raise Failure(f"{out} exists, and has no journal to go on from.", "Choose another --out, or add --restart.")
        self._file = self.path.open("a+b")
        try:
            self._claim(out)
            if fresh:
                self._file.truncate(0)
            last_target = self._read()
            if self._offsets and last_target != target and earlier != "keep":
                raise Failure(
                    f"{out} holds replies from {last_target}, but this is {target}.",
                    "Add --restart to send every line again, or --resume to keep those replies.",
                )
            if last_target != target:
                self._append({"format": FORMAT, "target": target})
        except BaseException:
            self._file.close()
            raise

    def __contains__(self, key: str) -> bool:
        return self._offsets.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        offset = self._offsets.get(key)
        if offset is None:
            raise KeyError(key)
        with self._lock:
            self._file.seek(offset)
            return json.loads(self._file.readline())["reply"]

    def __setitem__(self, key: str, reply: Any) -> None:
        self._offsets[key] = self._append({"key": key, "reply": reply})

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _claim(self, out: Path) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Failure(f"Another call is writing {out}.", "Wait for it, or choose another --out.") from None

    def _read(self) -> str | None:
        """Index the replies, and return the target that the last run named."""
        target, offset = None, self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):  # The run was killed in mid-write.
                break
            try:
                record = json.loads(line)
                if "format" in record:
                    fix = "Upgrade handlerkit, or add --restart."
                    require_format(self.path, record["format"], FORMAT, fix, error=Failure)
                    target = record["target"]
                else:
                    self._offsets[str(record["key"])] = offset
            except (ValueError, LookupError, TypeError):
                pass  # A damaged line costs one request, which is sent again.
            offset += len(line)
        self._file.truncate(offset)
        return target

    def _append(self, record: dict[str, Any]) -> int:
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()
            return offset
