"""The results of the commands, as text, JSON or CSV."""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeps import console
from sweeps.command_line.exit_status import ARGUMENTS
from sweeps.errors import InputError, Interrupted, SweepError
from sweeps.redaction import redact_text
from sweeps.reporting import terminal
from sweeps.reporting.formatting import format_csv
from sweeps.reporting.listing import build_sweep_row
from sweeps.reporting.summary import Summary, show, summarize_sweep, summarize_trial
from sweeps.storage.sweep_directory import SweepDirectory, find_sweep_directories, format_command, format_path

if TYPE_CHECKING:
    from sweeps.commands.doctor import Check


class Printer:
    """Prints a command's result. For JSON or CSV, it redirects all other output of the process to stderr."""

    def __init__(self, as_json: bool = False, as_csv: bool = False) -> None:
        if as_json and as_csv:
            raise InputError("Choose one of --json and --csv.")
        self._format = "json" if as_json else "csv" if as_csv else "text"
        if self._format != "text":
            self._stream = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
            os.dup2(2, 1)

    def close_stream(self) -> None:
        """Close the original stdout, so that the caller of a detached sweep reads end-of-file."""
        if self._format != "text":
            self._stream.close()
        self._format = "text"

    def _write_structured(self, document: Any, get_rows: Callable[[], list[dict[str, Any]]] = list) -> bool:
        """Write `document` as JSON or `get_rows()` as CSV. Return False if the format is text."""
        if self._format == "text":
            return False
        self._stream.write(json.dumps(document) + "\n" if self._format == "json" else format_csv(get_rows()))
        self._stream.flush()
        return True

    def print_detached(self, sweep_directory: Path) -> None:
        follow, stop = format_command("show", sweep_directory, "--follow"), format_command("stop", sweep_directory)
        console.log_info(f"Running in the background. Follow: {follow}  Stop: {stop}")
        if not self._write_structured(show(sweep_directory).to_dict()):
            terminal.print_line(format_path(sweep_directory))

    def print_summary(self, summary: Summary, sweep: SweepDirectory | None = None) -> None:
        if not self._write_structured(summary.to_dict(), summary.rows):
            terminal.print_summary(summary, sweep)

    def run_and_print(self, run_sweep: Callable[[], Summary]) -> None:
        """Print the summary that `run_sweep` returns. JSON is printed even if the sweep fails or is interrupted."""
        try:
            summary = run_sweep()
        except (SweepError, Interrupted) as error:
            if error.sweep_directory and self._format == "json":
                self.print_summary(show(error.sweep_directory))
            if isinstance(error, Interrupted) and not error.args:
                command = shlex.join(["sweep", *ARGUMENTS])
                error.args = (f"Interrupted before anything was trained. To start again: {command}",)
            raise
        self.print_summary(summary)

    def print_trial(self, sweep: SweepDirectory, number: int) -> None:
        trial = summarize_trial(sweep.get_trial(number), sweep.study, sweep.state)
        log_path = sweep.get_log_path(number)
        log = redact_text(log_path.read_bytes().decode(errors="backslashreplace")) if log_path.exists() else ""
        if not self._write_structured({**vars(trial), "log": log}, lambda: trial.history):
            terminal.print_trial(sweep, trial, log)

    def print_comparison(self, sweeps: list[SweepDirectory]) -> None:
        summaries = list(map(summarize_sweep, sweeps))
        if not self._write_structured({"sweeps": [summary.to_dict() for summary in summaries]}):
            terminal.print_comparison(sweeps, summaries)

    def print_leaderboard(self, root: Path, summaries: dict[str, Summary]) -> None:
        documents = [summary.to_dict() for summary in summaries.values()]
        if not self._write_structured({"dir": str(root), "sweeps": documents}):
            terminal.print_sweeps({name: build_sweep_row(each) for name, each in summaries.items()}, "model")
            terminal.print_line(f"Each has its model and report under {format_path(root)}")

    def print_sweeps(self, root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"{root} is not a directory.")
        rows, documents = {}, []
        for sweep_directory in find_sweep_directories(root):
            try:
                summary = summarize_sweep(sweep := SweepDirectory(sweep_directory))
            except (SweepError, OSError) as error:  # another account's journal may be unreadable
                console.log_warning(str(error))
                continue
            row = rows[format_path(sweep_directory)] = build_sweep_row(summary, sweep)
            extras = {"owner": row["owner"], "resources": row["resources"], "trial_budget": sweep.run_config.trials}
            documents.append(summary.to_dict() | extras)
        if self._write_structured({"sweeps": documents}):
            return
        if rows:
            terminal.print_sweeps(rows)
        else:
            terminal.print_line(f"There are no sweeps in {root}.")

    def print_checks(self, checks: Iterator["Check"]) -> bool:
        """Print each check as it completes. Return whether none failed."""
        results = []
        for check in checks:
            results.append(vars(check) | {"detail": redact_text(check.detail)})
            if self._format == "text":
                status = {True: "ok", False: "FAILED", None: "absent"}[check.ok]
                terminal.print_line(f"{status:7}{check.name:13} {check.detail}")
        self._write_structured({"checks": results})
        return all(result["ok"] is not False for result in results)

    def print_predictions(self, results: list[dict[str, Any]]) -> None:
        """Print the predictions in `results`, then raise InputError if any file was unreadable."""
        unreadable = [row for row in results if "error" in row]
        predictions = [row for row in results if "error" not in row]

        def get_rows() -> list[dict[str, Any]]:
            return [
                {key: row[key] for key in ("file", "class", "probability")}
                | {f"p({name})": probability for name, probability in row["probabilities"].items()}
                for row in predictions
            ]

        if not self._write_structured({"predictions": predictions, "unreadable": unreadable}, get_rows):
            for row in predictions:
                top_classes = sorted(row["probabilities"].items(), key=lambda item: -item[1])[:3]
                text = ", ".join(f"{name} {probability:.1%}" for name, probability in top_classes)
                print(console.escape_control_characters(f"{row['file']}: {text}"))
        if unreadable:
            raise InputError("\n".join(f"Cannot read {row['file']}: {row['error']}." for row in unreadable))
