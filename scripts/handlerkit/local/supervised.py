"""A handler's process, with what a server must know about it: whether it can answer, and how to stop its work."""

import contextlib
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common import env
from ..common.hosting import worker
from ..common.hosting.call import stop_after
from ..common.hosting.child import Child, Parts

PROBE_SECONDS = 3


class SupervisedChild(Child):
    """Like the platform, it stops no request that a client still waits for. It only reports one that is stuck."""

    def __init__(self, folder: Path, environ: Mapping[str, str], *, python: str, log: int, cwd: Path) -> None:
        self._busy_since: float | None = None
        self._down: str | None = None  # Why the last start failed, here or in the private runtime.
        self._closed = False
        self._probe = threading.Thread()
        self._probing = threading.Lock()
        super().__init__(folder, folder, environ, python=python, log=log, cwd=cwd)

    def trouble(self) -> str | None:
        """What keeps the handler from answering, if anything. One that is down is started again."""
        with self._probing:
            if self._lock.acquire(blocking=False):
                self._probe = threading.Thread(target=self._ping_and_release, daemon=True)
                self._probe.start()
            probe = self._probe
        if probe.is_alive():
            probe.join(PROBE_SECONDS)
        if self._down:
            return f"The handler cannot restart: {self._down}"
        if probe.is_alive() or not self._started:
            return "The handler is restarting. If that does not end, see the log."
        if self._is_stuck():
            return (
                f"A request has run for more than {self._patience():g} s, so the handler seems stuck. "
                "End that request, or raise REQUEST_TIME_LIMIT."
            )
        return None

    def abandon(self) -> None:
        """Nobody waits for the request under way. A restart costs a model load, so it is kept for a stuck handler."""
        if self._is_stuck():
            self._process.kill()
        elif self._busy_since is not None:
            self.cancel()

    def close(self) -> None:
        self._closed = True
        super().close()

    def _patience(self) -> float:
        """A hand-written handler has no time limit of its own, so it is held to the usual one."""
        time_limit = self.time_limit
        if time_limit is None:
            time_limit = env.Settings().request_time_limit
            with contextlib.suppress(ValueError):
                time_limit = env.load_settings(env.Settings, self._environ).request_time_limit
        return stop_after(time_limit)

    def _is_stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > self._patience()

    def _ping_and_release(self) -> None:
        try:
            with contextlib.suppress(ValueError, RuntimeError, OSError):  # `_down` has the cause.
                self._ask([worker.PING])
        finally:
            self._lock.release()

    def _spawn(self) -> None:
        if self._closed:
            raise RuntimeError("The handler was stopped.")
        super()._spawn()
        if self._closed:  # By another thread, meanwhile.
            self._stop()

    def _await_start(self) -> None:
        try:
            super()._await_start()
        except (ValueError, RuntimeError) as error:
            self._down = str(error)
            raise

    def _exchange(self, message: Parts | None, timeout: float | None) -> dict[str, Any]:
        if message is not None:
            self._busy_since = time.monotonic()
        try:
            answer = super()._exchange(message, timeout)
        finally:
            self._busy_since = None
        self._down = answer["error"] if answer.get("down") else None
        return answer
