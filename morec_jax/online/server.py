"""`morec serve`: binds the address, compiles, and then answers requests."""

import asyncio
import gc
import logging
import os
import socket
import threading
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from morec_jax.data.store.event_store import open_run_store
from morec_jax.errors import InputError
from morec_jax.online import messages
from morec_jax.online.app import make_app
from morec_jax.online.guard import is_loopback
from morec_jax.online.service import Service, keep_fresh
from morec_jax.options import ServeOptions
from morec_jax.runs.manifest import Run

logger = logging.getLogger("morec_jax")

REFRESH_SECONDS = 1.0
MOST_CONNECTIONS = 2048
SHORTEST_TOKEN = 16


class HeaderTimeoutProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Closes a connection that sends no complete headers in time. Uvicorn has no such timeout."""

    _header_timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_header_timer()

    def on_response_complete(self) -> None:
        self._header_timer.cancel()
        self._start_header_timer()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._header_timer.cancel()
        super().connection_lost(error)

    def _start_header_timer(self) -> None:
        def close_if_waiting() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        self._header_timer = self.loop.call_later(
            messages.REQUEST_TIMEOUT_SECONDS, close_if_waiting
        )


def serve(run_directory: str | os.PathLike[str], options: ServeOptions) -> None:
    run, token = Run.open(run_directory), os.environ.get("MOREC_TOKEN", "")
    if (token or not is_loopback(options.host)) and len(token) < SHORTEST_TOKEN:
        raise InputError(
            f"To serve on {options.host}, set MOREC_TOKEN to a secret of at least "
            f"{SHORTEST_TOKEN} characters. Clients send it as `Authorization: Bearer ...`."
        )
    with _bound(options) as listener, open_run_store(run.path, options, create=True) as store:
        logger.info("Compiling.")
        service, stop = Service(run, store, options.epsilon), threading.Event()
        config = uvicorn.Config(
            make_app(service, token),
            log_level="error",
            lifespan="off",
            http=HeaderTimeoutProtocol,
            ws="none",
            limit_concurrency=MOST_CONNECTIONS,
        )
        gc.freeze()  # a full collection over all that is loaded would stall requests for 100 ms
        watcher = threading.Thread(target=keep_fresh, args=(service, stop, REFRESH_SECONDS))
        listener.listen(MOST_CONNECTIONS)
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        logger.info("Serving the model of step %d on http://%s:%d", service.engine.step, host, port)
        watcher.start()
        try:
            uvicorn.Server(config).run([listener])
        finally:
            stop.set()
            watcher.join()


def _bound(options: ServeOptions) -> socket.socket:
    """Not yet listening: a taken port is reported at once, and no request waits for a compile."""
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((options.host, options.port))
    except OSError as error:
        listener.close()
        place = f"{options.host}:{options.port}"
        raise InputError(f"Cannot listen on {place}: {error.strerror or error}.") from None
    return listener
