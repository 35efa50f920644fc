"""A program's standard output and error: passed on to the trial's log, and searched for `metric.pattern`."""

import sys
from collections.abc import Iterator

from sweeps.programs.metric_pattern import COLOURS, MetricPattern
from sweeps.redaction import StreamRedactor, get_redactor, get_registered_redactor

TAIL_BYTES = 2**16


class ProgramOutput:
    def __init__(self, pattern: str | None) -> None:
        self._pattern = MetricPattern(pattern) if pattern else None
        self._partial_line = self._tail = b""
        self._redactor = StreamRedactor(get_registered_redactor)  # the reader of this process's output does the rest

    def write_chunk(self, chunk: bytes, *, is_final: bool = False) -> None:
        sys.stdout.write(self._redactor.redact_chunk(chunk, is_final=is_final).decode(errors="backslashreplace"))
        sys.stdout.flush()
        self._tail = (self._tail + chunk)[-TAIL_BYTES:]

    def find_values(self, chunk: bytes) -> Iterator[float]:
        """Yield the metric's values in the lines that `chunk` completes."""
        if self._pattern:
            lines, newline, rest = (self._partial_line + chunk).rpartition(b"\n")
            self._partial_line = rest[-TAIL_BYTES:]
            yield from self._pattern.find_values(lines) if newline else ()

    def format_tail(self) -> str:
        redactor = get_redactor()
        tail = redactor.strip_partial_secret(self._tail) if len(self._tail) == TAIL_BYTES else self._tail
        return redactor.redact_text(COLOURS.sub("", redactor.redact_bytes(tail).decode(errors="replace")))

    def describe_missing_match(self) -> str | None:
        """Return the error message for output without a match, or None if there is no pattern."""
        if not self._pattern:
            return None
        lines = self.format_tail().splitlines()[-8:]
        ending = "\n".join(["It ended with:", *lines]) if lines else "It printed nothing."
        return f"No line of the program's output matches metric.pattern, {self._pattern.pattern}. {ending}"
