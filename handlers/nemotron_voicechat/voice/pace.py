"""Logs it when a live call's frames take longer than they last."""

import logging
import time

log = logging.getLogger("handlerkit")

FIRST_WARNING_SECONDS = 1.0


class Pace:
    """It goes by the clock, since sound also waits when a client sends a whole file at once."""

    def __init__(self, frame_seconds: float) -> None:
        self._frame_seconds = frame_seconds
        self._warn_at = FIRST_WARNING_SECONDS
        self.restart()

    def restart(self) -> None:
        """The call has caught up with its caller."""
        self._since, self._frames = time.monotonic(), 0

    def count_frame(self) -> None:
        self._frames += 1
        spent = time.monotonic() - self._since
        behind = spent - self._frames * self._frame_seconds
        if behind >= self._warn_at:
            self._warn_at = 2 * behind
            message = "A call is %.1f s behind its caller: its last %d frame(s) of %.0f ms took %.1f s."
            log.warning(message, behind, self._frames, 1000 * self._frame_seconds, spent)
