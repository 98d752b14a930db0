"""A server's process: its log, its end, and the most memory that it took."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ..log import HandlerLog

POLL_SECONDS = 0.1
STOP_SECONDS = 10
LINES_KEPT = 500
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class KeptLog(HandlerLog):
    """Also keeps the last lines, as the server wrote them."""

    def __init__(self, staged: Path, sources: Mapping[str, Path]) -> None:
        self.lines: deque[str] = deque(maxlen=LINES_KEPT)
        super().__init__(staged, sources)

    def name_sources(self, text: str) -> str:
        self.lines.append(text)
        return super().name_sources(text)


class ServerProcess:
    def __init__(self, command: list[str], environ: Mapping[str, str], cwd: Path, log: KeptLog) -> None:
        self.peak_bytes = 0  # Known once it has ended.
        self._log = log
        self._stopped = False
        self._process = subprocess.Popen(
            command, env=environ, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log.descriptor, stderr=log.descriptor
        )

    @property
    def exit_code(self) -> int | None:
        """None while it runs. `Popen.poll` would throw away the system's record of its memory."""
        if self._process.returncode is None:
            pid, status, usage = os.wait4(self._process.pid, os.WNOHANG)
            if pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                self.peak_bytes = usage.ru_maxrss * RSS_UNIT
        return self._process.returncode

    def stop(self) -> str:
        """As the platform does, with SIGTERM and then SIGKILL. Returns the end of the log."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.exit_code is None:
                os.kill(self._process.pid, number)
                self._await_end()
        if not self._stopped:
            self._stopped = True
            self._log.close()
        return "\n".join(self._log.lines)

    def _await_end(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        while self.exit_code is None and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
