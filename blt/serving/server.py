"""The uvicorn server, which no client can hold up by doing nothing."""

import asyncio
import logging
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from blt.serving.app import Service

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 5
_SEND_BUFFER_BYTES = 2**17  # A larger one would hide for long that a client has stopped reading.


def _dropping_after(seconds: float) -> type[H11Protocol]:
    class Connection(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES
            )
            self._await_request()

        def on_response_complete(self) -> None:
            self._await_request()
            super().on_response_complete()

        def _await_request(self) -> None:
            self.loop.call_later(seconds + self.timeout_keep_alive, self._close_unless_used, self.cycle)

        def _close_unless_used(self, last_request: object) -> None:
            if self.cycle is last_request:
                self.transport.close()
                self.loop.call_later(seconds, self.transport.abort)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._deadline = self.loop.call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._deadline.cancel()

    return Connection


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        connection = _dropping_after(service.limits.max_stall_seconds)
        super().__init__(uvicorn.Config(service.app(), http=connection, log_level="warning"))
        self.service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_requests())
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()

    async def _end_requests(self) -> None:
        await asyncio.sleep(_SECONDS_TO_FINISH)
        log.info(f"Shutting down: {self.service.end_requests()} requests had not finished, and were ended.")
        await asyncio.sleep(1)
        for connection in tuple(self.server_state.connections):
            connection.transport.abort()
