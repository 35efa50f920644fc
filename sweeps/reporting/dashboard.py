"""Serves optuna-dashboard on loopback, over an in-memory study that is rebuilt from the journal."""

import importlib.util
import threading
from collections.abc import Callable
from typing import Any

import optuna

from sweeps.errors import make_missing_extra_error
from sweeps.reporting.optuna_study import build_optuna_study
from sweeps.reporting.web_server import serve_on_loopback
from sweeps.storage.sweep_directory import SweepDirectory


def serve_dashboard(sweep: SweepDirectory, port: int, on_start: Callable[[str], object]) -> None:
    """Serve until interrupted. `on_start` receives the dashboard's URL."""
    if not importlib.util.find_spec("optuna_dashboard"):
        raise make_missing_extra_error("dashboard", "The dashboard")
    import optuna_dashboard

    app: Any = None
    journal_offset = 0
    lock = threading.Lock()

    def handle_request(environ: dict[str, Any], start_response: Any) -> Any:
        nonlocal app, journal_offset
        with lock:
            sweep.refresh()
            # The page assumes that a finished trial never changes, so the study is rebuilt only on a page load.
            if not app or (environ["PATH_INFO"].startswith("/dashboard") and sweep.reader.offset != journal_offset):
                storage = optuna.storages.InMemoryStorage()
                build_optuna_study(sweep, storage)
                app, journal_offset = optuna_dashboard.wsgi(storage), sweep.reader.offset
        return app(environ, start_response)

    serve_on_loopback(handle_request, port, lambda origin: on_start(f"{origin}/dashboard"))
