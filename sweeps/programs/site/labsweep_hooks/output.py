"""Blocks the program after each line that matches `metric.pattern`, so that it cannot run past a rung."""

from __future__ import annotations

import io
import os
import re
import sys

from .connection import MonitorConnection

NOT_FINITE = re.compile(r"\b(nan|inf)\b", re.IGNORECASE)
MAX_LINE_LENGTH = 10_000


def may_contain_non_finite(text: str) -> bool:
    """A quick filter for `NOT_FINITE`, which is slow on large output."""
    lowercase_text = text.lower()
    return "nan" in lowercase_text or lowercase_text.count("inf") > lowercase_text.count("info")


def observe_stream(stream_name: str, pattern: str, required_text: str, connection: MonitorConnection) -> None:
    """Replace `sys.stdout` or `sys.stderr`. `required_text` is literal text that occurs in every match of `pattern`."""
    search = re.compile(pattern).search

    class ObservedStream(io.TextIOWrapper):
        partial_line = ""

        def write(self, text: str) -> int:
            count = super().write(text)
            complete_lines, newline, rest = (self.partial_line + text).rpartition("\n")
            self.partial_line = rest[-MAX_LINE_LENGTH:]
            if newline and required_text in complete_lines:
                lines = "\n".join(line for line in complete_lines.split("\n") if required_text in line)
                lines = NOT_FINITE.sub("0.0", lines) if may_contain_non_finite(lines) else lines
                if any(map(search, lines.replace("\r", "\n").split("\n"))):
                    self.flush()
                    connection.send_message({"type": "output"})
            return count

    original = getattr(sys, stream_name)
    buffer = os.fdopen(original.fileno(), "wb", buffering=0, closefd=False)
    setattr(sys, stream_name, ObservedStream(buffer, original.encoding, original.errors, write_through=True))
