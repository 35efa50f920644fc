"""`sweep serve`: a web application with every sweep under a directory, its live report and its trials' logs."""

import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flask
from plotly.offline import get_plotlyjs
from werkzeug.wrappers import Response

from sweeps.console import escape_control_characters
from sweeps.errors import InputError, SweepError
from sweeps.reporting.catalog import Catalog, CatalogEntry
from sweeps.reporting.logs import read_trial_log
from sweeps.reporting.report import build_report_context, render_template
from sweeps.reporting.summary import summarize_sweep, summarize_trial
from sweeps.reporting.web_server import serve_on_loopback
from sweeps.storage.request_queue import create_request_file, get_trial_stop_path
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.system.files import get_file_version

MAX_LOG_BYTES = 500_000
RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "Referrer-Policy": "same-origin",  # the URL holds the token
    "X-Content-Type-Options": "nosniff",
}


def _make_text_response(text: object, status: int) -> Response:
    return Response(escape_control_characters(text), status, mimetype="text/plain")


def _render_page(template_name: str, inputs: object, build_context: Callable[[], dict[str, Any]]) -> Response:
    """`inputs` changes whenever the page would. If the browser has that version, `build_context` is not called."""
    version = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]
    if version in flask.request.if_none_match:
        return Response(status=304)
    page = render_template(template_name, **build_context(), version=version, url_for=flask.url_for)
    return Response(page, mimetype="text/html", headers={"ETag": f'"{version}"'})


def _get_page_inputs(entry: CatalogEntry) -> tuple[object, ...]:
    return entry.id, entry.version, entry.is_running and entry.stop_request_path.exists()


def _can_stop_trial(entry: CatalogEntry, sweep: SweepDirectory, number: int) -> bool:
    is_unfinished = sweep.get_trial(number).state in ("running", "pending", "paused")
    return is_unfinished and entry.can_stop and not sweep.pending_confirmation


def create_application(root: Path, token: str) -> flask.Flask:
    """Return the application, after reading every journal in `root`. Each request must have `token` in its query."""
    application, catalog = flask.Flask(__name__, static_folder=None), Catalog(root)
    catalog.list_entries()

    # Not a cookie: a browser sends those to every port of a host, so other accounts' servers would receive it.
    @application.before_request
    def check_token() -> Response | None:
        if secrets.compare_digest(flask.request.args.get("token", "").encode(), token.encode()):
            return None
        return _make_text_response("The token is missing or wrong. Open the URL that `sweep serve` printed.", 403)

    @application.url_defaults
    def add_token(_endpoint: str, values: dict[str, Any]) -> None:
        values["token"] = token

    @application.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        for name, value in RESPONSE_HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @application.errorhandler(SweepError)
    @application.errorhandler(OSError)
    def handle_error(error: Exception) -> Response:
        return _make_text_response(error, 404 if isinstance(error, InputError) else 500)

    def get_entry(sweep_id: str) -> CatalogEntry:
        entry = catalog.find_entry(sweep_id)
        if not entry or not entry.row:
            raise InputError(entry.error if entry else "There is no such sweep.")
        return entry

    @application.get("/")
    def list_sweeps() -> Response:
        entries = catalog.list_entries()
        inputs = list(map(_get_page_inputs, entries))
        return _render_page("sweep_list.html.j2", inputs, lambda: {"name": catalog.root, "entries": entries})

    @application.get("/plotly.js")
    def get_plotly_script() -> Response:
        headers = {"Cache-Control": "private, max-age=86400"}
        return Response(get_plotlyjs(), mimetype="text/javascript", headers=headers)

    @application.get("/sweeps/<sweep_id>")
    def show_report(sweep_id: str) -> Response:
        entry = get_entry(sweep_id)

        def build_context() -> dict[str, Any]:
            with entry.open_sweep() as sweep:
                context = build_report_context(sweep, summarize_sweep(sweep), entry.get_importances(sweep))
                return context | {"entry": entry, "notice": sweep.notice}

        return _render_page("live_report.html.j2", _get_page_inputs(entry), build_context)

    @application.get("/sweeps/<sweep_id>/trials/<int:number>")
    def show_trial(sweep_id: str, number: int) -> Response:
        entry = get_entry(sweep_id)
        request_path = get_trial_stop_path(entry.path, number)

        def build_context() -> dict[str, Any]:
            with entry.open_sweep() as sweep:
                return {
                    "name": f"Trial {number} of {entry.name}",
                    "entry": entry,
                    "trial": summarize_trial(sweep.get_trial(number), sweep.study, sweep.state),
                    "unit": sweep.config.unit,
                    "log": read_trial_log(sweep, number, MAX_LOG_BYTES),
                    "can_stop": _can_stop_trial(entry, sweep, number),
                    "stop_request_path": request_path,
                }

        log_version = get_file_version(str(entry.path / "logs" / f"trial-{number}.log"))
        return _render_page("trial.html.j2", (entry.version, log_version, request_path.exists()), build_context)

    @application.post("/sweeps/<sweep_id>/stop")
    def stop_sweep(sweep_id: str) -> Response:
        if (entry := get_entry(sweep_id)).is_running:
            create_request_file(entry.stop_request_path)
        return flask.redirect(flask.url_for("show_report", sweep_id=sweep_id), 303)

    @application.post("/sweeps/<sweep_id>/trials/<int:number>/stop")
    def stop_trial(sweep_id: str, number: int) -> Response:
        with (entry := get_entry(sweep_id)).open_sweep() as sweep:
            if _can_stop_trial(entry, sweep, number):
                create_request_file(get_trial_stop_path(entry.path, number))
        return flask.redirect(flask.url_for("show_trial", sweep_id=sweep_id, number=number), 303)

    return application


def serve_sweeps(root: Path, port: int, on_start: Callable[[str], object]) -> None:
    """Serve the sweeps in `root` until interrupted. `on_start` receives the URL, with the token."""
    if not root.is_dir():
        raise InputError(f"{root} is not a directory.")
    token = secrets.token_hex(16)
    serve_on_loopback(create_application(root, token), port, lambda origin: on_start(f"{origin}/?token={token}"))
