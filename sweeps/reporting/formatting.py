"""Text formats for numbers, parameters and rows, shared by the terminal output and the report."""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

_FORMULA_PREFIXES = tuple("=+-@\t\r")


def format_score(value: float | None) -> str:
    """Format a metric with four decimals, or four significant digits if it is very small or very large."""
    if value is None:
        return "-"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 or value == 0 else f"{value:.4g}"


def format_value(value: Any) -> str:
    """Format a parameter's value, with three significant digits for a float."""
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value)


def format_params(params: Mapping[str, Any], names: Iterable[str] | None = None) -> str:
    """Format `params` as `name=value` pairs, limited to `names` if given."""
    names = params if names is None else names
    return " ".join(f"{name}={format_value(params[name])}" for name in names if name in params)


def format_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {format_score(value)}" for name, value in metrics.items())


def format_duration(total_seconds: float) -> str:
    """Format a duration as "42s", "3m05s" or "2h10m"."""
    minutes, seconds = divmod(round(total_seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def pluralize_count(count: int, noun: str) -> str:
    """Return, for example, "1 trial" or "1,200 trials"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES) else value


def format_csv(rows: list[dict[str, Any]]) -> str:
    """Format `rows` as CSV. A string that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_format_csv_cell, columns))
    writer.writerows([_format_csv_cell(row.get(column)) for column in columns] for row in rows)
    return output.getvalue()
