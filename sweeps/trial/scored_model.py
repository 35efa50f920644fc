"""The file beside an epoch's weights from which the export restores the scored model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from sweeps.errors import convert_write_errors
from sweeps.trial.recorded_call import RecordedCall


@dataclass(frozen=True)
class ScoredModel:
    """What the export needs besides the weights.

    Attributes:
        snapshot: The result of `serialize_module`, or None if the module cannot be pickled.
        call: The first evaluation call behind the score, or None if none was observed.
    """

    snapshot: bytes | None = None
    call: RecordedCall | None = None

    def save(self, path: Path) -> None:
        snapshot = torch.from_numpy(np.frombuffer(self.snapshot or b"", np.uint8).copy())
        with convert_write_errors(path), path.open("wb") as file:
            torch.save({"snapshot": snapshot, "call": self.call}, file)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read `path`. Sweeps of release 0.4.0 and earlier have no such file, and give an empty result."""
        if not path.is_file():
            return cls()
        stored = torch.load(path, map_location="cpu", weights_only=True)
        return cls(stored["snapshot"].numpy().tobytes() or None, stored["call"])
