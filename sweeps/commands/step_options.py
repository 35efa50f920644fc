"""Passes a sweep's definition of a step to the tuner."""

from typing import Any

from sweeps.config.schedule import check_epoch_limit
from sweeps.storage.codec import decode_space
from sweeps.storage.config import SweepConfig


def get_step_options(config: SweepConfig) -> dict[str, Any]:
    """Return the Tuner's arguments that define a trial's steps and their limit."""
    return {
        "is_capped": config.is_capped,
        "report_limit": config.report_limit,
        "unit": None if config.detects_unit else config.unit,
        "check_epoch_limit": lambda: check_epoch_limit(config.epochs, decode_space(config.space), config.task),
    }
