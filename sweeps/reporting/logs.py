"""A trial's log as plain text, for the terminal, the report and `sweep serve`."""

import click

from sweeps.console import escape_control_characters
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.system.files import read_file_within


def collapse_progress_bars(log: str) -> str:
    """Keep only the text after each line's last carriage return, as a terminal does."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in log.rstrip("\n").split("\n"))


def read_trial_log(sweep: SweepDirectory, number: int, max_bytes: int) -> str:
    """Return the whole lines among the last `max_bytes` of the log, without colors and secrets."""
    content = read_file_within(sweep.path, sweep.get_log_path(number), max_bytes + 1)
    if len(content) > max_bytes:
        content = b"[earlier output omitted]\n" + content.split(b"\n", 1)[-1]
    return escape_control_characters(collapse_progress_bars(click.unstyle(content.decode(errors="backslashreplace"))))
