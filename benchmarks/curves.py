"""Tables of recorded learning curves. This module imports only NumPy, so that Syne Tune's environment can use it.

A file FAMILY-TASK.npz holds X (configurations × parameters, from 0 to 1) and Y (configurations × steps: the validation
loss, NaN once diverged). It may hold `cost`, each configuration's cost of a step, which is otherwise 1. If Y is
noisy, `truth` holds each configuration's final loss without the noise. Only the regret may depend on it.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np


class Table:
    def __init__(self, path: Path) -> None:
        with np.load(path) as arrays:
            self.configs = arrays["X"].astype(float)
            self.losses = arrays["Y"].astype(float)
            self.costs = arrays["cost"].astype(float) if "cost" in arrays else np.ones(len(self.configs))
            self.truths = arrays["truth"].astype(float) if "truth" in arrays else None
        self.name = path.stem
        self.family = path.stem.partition("-")[0]
        self.step_count = self.losses.shape[1]
        self.parameter_names = [f"x{column}" for column in range(self.configs.shape[1])]
        best_losses = np.nan_to_num(self.losses, nan=np.inf).min(1) if self.truths is None else self.truths
        self._best_loss, self._median_loss = best_losses.min(), np.median(best_losses)

    def compute_regret(self, loss: float, row: int | None) -> float:
        """Scale `loss`, or the truth of `row`, so that the table's best is 0 and its median is 1. Clip it at 1."""
        if self.truths is not None and row is not None:
            loss = self.truths[row]
        return min(1.0, float((loss - self._best_loss) / (self._median_loss - self._best_loss)))


class CurveLookup:
    """Maps each new configuration of one run to the nearest row that the run has not used.

    If rows were reused, a converging sampler would get the same curve repeatedly.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._rows: dict[tuple[float, ...], int] = {}
        self._is_used = np.zeros(len(table.configs), bool)

    def evaluate_step(self, params: Mapping[str, float], step: int) -> tuple[float, float]:
        """Return the loss after `step`, which is counted from 1, and the step's cost."""
        row = self.get_row(params)
        return float(self._table.losses[row, step - 1]), float(self._table.costs[row])

    def get_row(self, params: Mapping[str, float]) -> int:
        point = tuple(params[name] for name in self._table.parameter_names)
        if point not in self._rows:
            if self._is_used.all():
                self._is_used[:] = False
            distances = np.square(self._table.configs - point).sum(1)
            row = self._rows[point] = int(np.where(self._is_used, np.inf, distances).argmin())
            self._is_used[row] = True
        return self._rows[point]
