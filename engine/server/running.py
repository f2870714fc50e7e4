"""The server's process: the model on the thread that loaded it, HTTP on another, and an orderly end."""

import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn

from engine.server.access import Access
from engine.server.app import application
from engine.server.listening import url_of
from engine.server.service import Service
from surgery.support.console import human_bytes, say

_SWITCH_SECONDS = 2e-4  # a pass takes Python's lock hundreds of times, and waits this long while a prompt is tokenised
_STOPPING = "Stopping once the running requests end. Interrupt again to drop them."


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
    server = uvicorn.Server(config)

    def on_signal(number: int, frame: FrameType | None) -> None:
        if server.should_exit:
            server.force_exit = True
            raise KeyboardInterrupt
        server.should_exit = True
        threading.Thread(target=say, args=[_STOPPING]).start()  # the signal may have come in the middle of a write

    previous = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    sys.setswitchinterval(_SWITCH_SECONDS)
    with ThreadPoolExecutor(1, "http") as pool:
        http = pool.submit(server.run, [listener])
        http.add_done_callback(lambda _: scheduler.stop())
        try:
            say(
                f"Serving {service.name} at {url_of(listener)}/v1: {scheduler.parallel} slots of {service.context:,} "
                f"tokens, with up to {human_bytes(scheduler.cache_bytes)} of cache."
            )
            scheduler.run()
        finally:
            server.should_exit = server.force_exit = True
            for number, handler in previous.items():
                signal.signal(number, handler)
        http.result()
