"""The HTTP server of `sweep serve` and `sweep dashboard`."""

import logging
from collections.abc import Callable
from wsgiref.types import WSGIApplication

import waitress

from sweeps.errors import InputError
from sweeps.system.signals import check_interrupted

MAX_REQUEST_BYTES = 10_000_000


def serve_on_loopback(application: WSGIApplication, port: int, on_start: Callable[[str], object]) -> None:
    """Serve until interrupted. `on_start` receives `http://127.0.0.1:PORT`. A `port` of 0 selects a free one."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns of every request that waits for a thread
    try:
        server = waitress.create_server(
            application, host="127.0.0.1", port=port, threads=8, max_request_body_size=MAX_REQUEST_BYTES
        )
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    try:
        on_start(f"http://127.0.0.1:{server.effective_port}")
        server.run()
    finally:
        server.close()
    check_interrupted()  # waitress catches KeyboardInterrupt
