"""Assembles history rows, one for each step, from what a program logs."""

import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any


@dataclass(frozen=True)
class HistoryRow:
    step: int
    values: dict[str, Any]


def flatten_numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield each number under its dotted name, without W&B's own keys and the fields of media."""
    for name, value in values.items():
        if isinstance(value, dict) and "_type" not in value:
            yield from flatten_numbers(value, f"{prefix}{name}.")
        elif isinstance(value, int | float) and name not in ("_timestamp", "_runtime"):
            yield f"{prefix}{name}", value


def merge_values(target: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Update `target` in place. Nested dictionaries are merged, except for media."""
    for name, value in values.items():
        if isinstance(value, dict) and "_type" not in value and isinstance(target.get(name), dict):
            merge_values(target[name], value)
        else:
            target[name] = value


class WandbHistory:
    """Commits rows by the rules of `wandb.log`."""

    def __init__(self) -> None:
        self.step = 0
        self.pending_values: dict[str, Any] = {}

    def add_values(self, values: Mapping[str, Any], step: int | None, commit: bool | None) -> Iterator[HistoryRow]:
        """Yield the rows that `wandb.log(values, step, commit)` commits. Values for an earlier step are dropped."""
        if step is not None and step < self.step:
            return
        if step is not None and step > self.step:
            yield from self.commit_row()
            self.step = step
        merge_values(self.pending_values, values)
        if step is None if commit is None else commit:
            yield from self.commit_row()

    def commit_row(self) -> Iterator[HistoryRow]:
        row = HistoryRow(self.step, self.pending_values)
        self.step, self.pending_values = self.step + 1, {}
        if row.values:
            yield row


class TensorBoardHistory:
    """Merges the scalars of one step in one log directory into a row.

    A scalar is named by its tag. It is named `DIRECTORY/TAG`, as by W&B, if that is the sweep's metric or if another
    directory had the tag first.
    """

    def __init__(self, metric_names: tuple[str, ...]) -> None:
        self._metric_names = metric_names
        self._pending_rows: dict[str, HistoryRow] = {}  # by directory
        self._first_directories: dict[str, str] = {}  # by tag
        self._names: dict[tuple[str, str], str] = {}
        self.ambiguous_name: str | None = None  # that of a second series with the metric's tag

    def add_scalars(self, directory: str, step: int, scalars: Mapping[str, float]) -> Iterator[HistoryRow]:
        """Yield the directory's previous row if `step` differs from its step, or if a tag repeats."""
        values = {self._get_name(directory, tag): value for tag, value in scalars.items()}
        if (row := self._pending_rows.get(directory)) and (row.step != step or row.values.keys() & values.keys()):
            yield self._pending_rows.pop(directory)
        self._pending_rows.setdefault(directory, HistoryRow(step, {})).values.update(values)

    def commit_rows(self) -> Iterator[HistoryRow]:
        for directory in list(self._pending_rows):
            yield self._pending_rows.pop(directory)

    def _get_name(self, directory: str, tag: str) -> str:
        if (directory, tag) not in self._names:
            self._names[directory, tag] = self._choose_name(directory, tag)
        return self._names[directory, tag]

    def _choose_name(self, directory: str, tag: str) -> str:
        first_directory = self._first_directories.setdefault(tag, directory)
        qualified_names = itertools.accumulate(
            reversed(PurePath(directory).parts), lambda name, parent: f"{parent}/{name}", initial=tag
        )
        if name := next((name for name in list(qualified_names)[1:] if name in self._metric_names), None):
            return name
        if directory == first_directory:
            return tag
        prefix = os.path.relpath(directory, os.path.commonpath([directory, first_directory]))
        name = f"{PurePath(directory).name if prefix == '.' else prefix}/{tag}"
        if tag in self._metric_names:
            self.ambiguous_name = name
        return name
