"""Observes scalars as they are written to TensorBoard event files and by Lightning's CSV logger.

Those writers buffer for up to minutes, so reading their files could not stop a program at a rung.
"""

from __future__ import annotations

import functools
import numbers
import struct
from pathlib import Path
from typing import Any

from .connection import MonitorConnection
from .imports import call_when_imported
from .ranks import get_rank

EVENT_WRITER_MODULES = ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer")
CSV_LOGGER_MODULES = ("lightning.fabric.loggers.csv_logs", "lightning_fabric.loggers.csv_logs")
TENSOR_FORMATS = {1: "<f", 2: "<d"}  # by TensorFlow's DataType


def extract_scalars(event: Any) -> dict[str, float]:
    """Return the scalars of a TensorBoard `Event`, by tag."""
    scalars = {}
    for value in event.summary.value:
        if value.HasField("simple_value"):
            scalars[value.tag] = value.simple_value
        elif (tensor := value.tensor).dtype in TENSOR_FORMATS and not tensor.tensor_shape.dim:
            elements = tensor.float_val or tensor.double_val
            scalars[value.tag] = (elements or struct.unpack(TENSOR_FORMATS[tensor.dtype], tensor.tensor_content))[0]
    return scalars


def observe_loggers(connection: MonitorConnection) -> None:
    def observe_event_writer(module: Any) -> None:
        original = module.EventFileWriter.add_event

        @functools.wraps(original)
        def add_event(writer: Any, event: Any) -> None:
            original(writer, event)
            if (scalars := extract_scalars(event)) and not get_rank():
                directory = str(Path(writer.get_logdir()).absolute())
                connection.send_message(
                    {"type": "tensorboard", "directory": directory, "step": event.step, "values": scalars}
                )

        module.EventFileWriter.add_event = add_event

    def observe_csv_logger(module: Any) -> None:
        original = module._ExperimentWriter.log_metrics

        @functools.wraps(original)
        def log_metrics(writer: Any, *arguments: Any, **options: Any) -> None:
            original(writer, *arguments, **options)
            row = writer.metrics[-1]
            values = {name: float(value) for name, value in row.items() if isinstance(value, numbers.Real)}
            connection.send_message({"type": "csv", "step": int(values.pop("step", 0)), "values": values})

        module._ExperimentWriter.log_metrics = log_metrics

    for name in EVENT_WRITER_MODULES:
        call_when_imported(name, observe_event_writer)
    for name in CSV_LOGGER_MODULES:
        call_when_imported(name, observe_csv_logger)
