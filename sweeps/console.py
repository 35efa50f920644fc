"""Prints messages and progress bars to standard error. Standard output is reserved for results."""

import contextlib
import re
from collections.abc import Callable, Iterator

from rich.console import Console

from sweeps.redaction import redact_text

# Users' text must not be read as markup or emoji codes.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)
stdout = Console(markup=False, emoji=False, highlight=False)

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: object) -> str:
    """Redact secrets and escape control characters, so that users' text cannot control the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], redact_text(str(text)))


def log_info(text: str, style: str | None = None) -> None:
    # A closed terminal or pipe must not end a sweep; rich would exit on one.
    with contextlib.suppress(OSError, SystemExit):
        stderr.print(escape_control_characters(text), style=style, soft_wrap=True)


def log_warning(text: str) -> None:
    log_info(f"Warning: {text}", "yellow")


@contextlib.contextmanager
def show_progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar. Without a terminal, print one line instead."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    if not stderr.is_terminal:
        log_info(f"{description}...")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, TimeRemainingColumn(), console=stderr, disable=not stderr.is_terminal) as bars:
        bar = bars.add_task(escape_control_characters(description), total=total)
        yield lambda amount: bars.advance(bar, amount)
