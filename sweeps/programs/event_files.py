"""Reads TensorBoard event files whose writer the hooks do not observe, such as TensorFlow's."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from sweeps.programs.site.labsweep_hooks.loggers import extract_scalars

RECORD_HEADER = struct.Struct("<QI")  # the length of the record, and a checksum
CHECKSUM_SIZE = 4


def find_event_files(directory: Path, start_time: float) -> list[Path]:
    """Return the event files under `directory` that were modified since `start_time`. Links are not followed."""
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names if ".tfevents." in name)
    return sorted(path for path in paths if path.is_file() and path.stat().st_mtime >= start_time)


def read_scalars(path: Path) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the step and the scalars of each event, up to the first record that is truncated or malformed."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event

    file_size = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
            length = RECORD_HEADER.unpack(header)[0]
            if file.tell() + length + CHECKSUM_SIZE > file_size:
                return
            try:
                event = Event.FromString(file.read(length + CHECKSUM_SIZE)[:length])
            except DecodeError:
                return
            if scalars := extract_scalars(event):
                yield event.step, scalars
