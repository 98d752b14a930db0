"""uvicorn's WebSocket, mended for a client that reads nothing."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol


class ImpatientWebSocket(WebSocketsSansIOProtocol):
    """Even a closed transport waits until all is sent, which would keep the socket for ever, and delay a stop."""

    def __init__(self, *, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = patience
        self._giving_up: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.set_write_buffer_limits(0)  # So that any byte which the kernel does not take pauses it.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._giving_up = self.loop.call_later(self._patience, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._giving_up:
            self._giving_up.cancel()

    def handle_ping(self) -> None:
        """A pong is written even while writing is paused."""
        super().handle_ping()
        if self.transport.get_write_buffer_size() > self.config.ws_max_size:
            self.transport.abort()

    def shutdown(self) -> None:
        super().shutdown()
        if self.transport.get_write_buffer_size():
            self.transport.abort()
