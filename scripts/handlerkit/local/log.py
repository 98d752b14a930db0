"""A handler's log, with the author's own files named in place of their staged copies."""

import contextlib
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path

from ..redact import redact

DRAIN_SECONDS = 2  # A process that the handler started may keep the pipe open.


class HandlerLog:
    """Copies what is written to `descriptor` to stderr. Working on the text covers every process."""

    def __init__(self, staged: Path, sources: Mapping[str, Path]) -> None:
        self._sources = sources
        roots = f"{re.escape(str(staged.resolve()))}|{re.escape(str(staged))}"
        names = "|".join(re.escape(name) for name in sorted(sources, key=len, reverse=True))
        self._staged_file = re.compile(rf"(?:{roots})/({names})(?![\w/])")
        readable, self.descriptor = os.pipe()
        self._copier = threading.Thread(target=self._copy, args=(readable,), daemon=True)
        self._copier.start()

    def name_sources(self, text: str) -> str:
        return self._staged_file.sub(lambda match: str(self._sources[match[1]]), text)

    def close(self) -> None:
        os.close(self.descriptor)
        self._copier.join(DRAIN_SECONDS)

    def _copy(self, readable: int) -> None:
        # With this `newline`, the lone carriage return of a progress bar ends a line too.
        with open(readable, encoding="utf-8", errors="replace", newline="") as pipe:
            for line in pipe:
                text = line.rstrip("\r\n")
                shown = redact(self.name_sources(text)) + line[len(text) :]
                # The terminal may be gone, and the handler must not block on a full pipe.
                with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                    stderr.write(shown.encode(errors="replace"))
