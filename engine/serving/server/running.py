"""The server's process: the model on the thread that loaded it, HTTP on another, and an orderly end."""

import asyncio
import signal
import socket
import sys
import threading
from types import FrameType

import uvicorn

from engine.generation.scheduler import Scheduler
from engine.serving.server.access import Access
from engine.serving.server.app import application
from engine.serving.server.listening import url_of
from engine.serving.server.service import Service
from surgery.support.console import human_bytes, say
from surgery.support.errors import SurgeryError

_SWITCH_SECONDS = 2e-4  # a pass takes Python's lock hundreds of times, and waits this long while a prompt is tokenised
_STOPPING = "Stopping once the running requests end. Interrupt again to drop them."
_PATIENCE_SECONDS = 5  # with a client, once the server is stopping


class _Server(uvicorn.Server):
    """uvicorn stops only when each client has sent its request and read its answer, which one may never do."""

    def __init__(self, config: uvicorn.Config, scheduler: Scheduler) -> None:
        super().__init__(config)
        self._scheduler = scheduler

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_laggards())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_laggards(self) -> None:
        """Those that have read nothing of what waits for them, and all once there has been no work for a while."""
        unsent: dict[asyncio.Transport, int] = {}
        was_idle = False
        while True:
            is_idle = self._scheduler.load() == (self._scheduler.parallel, 0)
            transports = [connection.transport for connection in self.server_state.connections]
            before, unsent = unsent, {transport: transport.get_write_buffer_size() for transport in transports}
            for transport, size in unsent.items():
                if (was_idle and is_idle) or 0 < size == before.get(transport):
                    transport.abort()
            was_idle = is_idle
            await asyncio.sleep(_PATIENCE_SECONDS)


def serve(service: Service, access: Access, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests already taken have ended. A second signal drops those."""
    scheduler = service.scheduler
    scheduler.warm()
    service.chat.warm()
    config = uvicorn.Config(
        application(service, access),
        lifespan="off",
        ws="none",
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep an idle connection, so that none is closed as it is reused
    )
    server = _Server(config, scheduler)

    def on_signal(number: int, frame: FrameType | None) -> None:
        if server.should_exit:
            raise KeyboardInterrupt
        server.should_exit = True
        threading.Thread(target=say, args=[_STOPPING]).start()  # the signal may have come in the middle of a write

    def answer() -> None:
        try:
            server.run([listener])
        finally:
            scheduler.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.Thread(target=answer, daemon=True).start()  # a daemon, so that a second signal need not wait for it
    say(
        f"Serving {service.name} at {url_of(listener)}/v1: {scheduler.parallel} slots of {service.context:,} tokens, "
        f"with up to {human_bytes(scheduler.cache_bytes)} of cache."
    )
    scheduler.run()
    if not server.should_exit:
        raise SurgeryError("the HTTP server stopped, for the reason above.")
