"""Timings read from a sweep's journal."""

import json
from pathlib import Path
from typing import Any


def read_events(sweep_directory: Path, event_type: str) -> list[dict[str, Any]]:
    lines = (sweep_directory / "journal.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == event_type]


def read_epochs(sweep_directory: Path) -> list[dict[str, Any]]:
    return [epoch for event in read_events(sweep_directory, "progress") for epoch in event["epochs"]]


def compute_active_seconds(sweep_directory: Path) -> float:
    """Return the time from the start of the first job to the last epoch."""
    return read_events(sweep_directory, "progress")[-1]["t"] - read_events(sweep_directory, "leg")[0]["t"]


def count_workers(sweep_directory: Path) -> int:
    return max(len(event["workers"]) for event in read_events(sweep_directory, "workers"))


def compute_utilization(sweep_directory: Path) -> float:
    """Return the fraction of the workers' active time spent training. Each epoch is weighted by its thread count."""
    epochs = read_epochs(sweep_directory)
    threads_per_worker = epochs[0]["threads"]
    training_seconds = sum(epoch["seconds"] * epoch["threads"] / threads_per_worker for epoch in epochs)
    return training_seconds / (count_workers(sweep_directory) * compute_active_seconds(sweep_directory))
