"""Finds the values of `metric.pattern` in a program's output."""

import math
import re
from collections.abc import Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from sweeps.errors import TrialUsageError
from sweeps.programs.site.labsweep_hooks.output import NOT_FINITE, may_contain_non_finite

COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def find_required_text(pattern: str) -> str:
    """Return the longest literal text in every match of `pattern`, which may be empty.

    It excludes "0" and ".", since a line is also matched with "0.0" substituted for nan and inf.
    """

    def flatten_literals(nodes: Any) -> Iterator[str]:
        for operator, argument in nodes:
            if operator is _parser.SUBPATTERN and not argument[1] & re.IGNORECASE:
                yield from flatten_literals(argument[3])
            else:
                yield chr(argument) if operator is _parser.LITERAL else "."

    if re.compile(pattern).flags & re.IGNORECASE:
        return ""
    return max(re.split(r"[0.]", "".join(flatten_literals(_parser.parse(pattern)))), key=len)


class MetricPattern:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self._search, self._required_text = re.compile(pattern).search, find_required_text(pattern)

    def find_values(self, output: bytes) -> Iterator[float]:
        """Yield at most one value for each line. A substring search skips most output, as it is far quicker."""
        text, required_text = COLOURS.sub("", output.decode(errors="replace")), self._required_text
        if required_text not in text:
            return
        may_be_non_finite = may_contain_non_finite(text)
        for line in [line for line in text.split("\n") if required_text in line]:
            # A progress bar redraws its line, and only its last state counts.
            for state in reversed(line.split("\r")):
                match = self._search(state)
                if not match and may_be_non_finite:  # a pattern for digits would pass over a diverged run
                    match = self._search(NOT_FINITE.sub("0.0", state))  # this preserves every index
                if match:
                    is_substituted = match[1] and match[1] != state[match.start(1) : match.end(1)]
                    yield math.nan if is_substituted else _parse_value(match[1])
                    break


def _parse_value(text: str) -> float:
    try:
        return float(text)
    except (TypeError, ValueError):
        raise TrialUsageError(f"metric.pattern found {text!r}, which is no number. Narrow its first group.") from None
