"""Keeps a copy of the weights of a trial's best epoch in memory until the next save."""

import secrets
from pathlib import Path
from typing import Any, NamedTuple

from sweeps.protocol.job import EpochReport, SavedWeights
from sweeps.space.objective import Score
from sweeps.trial.model_observer import ModelObserver
from sweeps.trial.scored_model import ScoredModel
from sweeps.trial.weights import Weights, copy_weights, unwrap_model, write_weights_file


class _ModelCopy(NamedTuple):
    weights: Weights
    model: ScoredModel


class BestWeights:
    def __init__(self, staging_directory: Path | None) -> None:
        self._staging_directory = staging_directory
        self._observer: ModelObserver | None = None
        self.reset_best(None)

    def reset_best(self, best_score: Score | None) -> None:
        """Free all copies. From now on, only a score better than `best_score` is a new best."""
        self.best_score = best_score
        self._best_epoch = 0
        self._ambiguity: str | None = None
        self._candidate: _ModelCopy | None = None  # from the current epoch, if it may become the best
        self._is_candidate_captured = False
        self._unsaved: _ModelCopy | None = None  # from `_best_epoch`
        self._buffers: Weights = {}  # of a discarded copy, for reuse

    @property
    def has_unsaved_weights(self) -> bool:
        return bool(self._unsaved and self._unsaved.weights)

    def set_observer(self, observer: ModelObserver | None) -> None:
        """Replace the observer, and remove the hooks of the previous one."""
        self.remove_hooks()
        self._observer = observer

    def remove_hooks(self) -> None:
        if self._observer:
            self._observer.remove_hooks()

    def capture_weights(self, model: Any) -> None:
        """Copy the weights of `model` now, instead of at the next `record_score`."""
        if self._staging_directory and self._observer:
            self._discard_candidate()
            module = unwrap_model(model)
            weights = copy_weights(module.state_dict(), self._buffers)
            self._candidate = _ModelCopy(weights, self._observer.capture_model(module))
            self._is_candidate_captured = self._observer.is_overridden = True

    def record_score(self, score: Score) -> None:
        """Copy the weights that produced `score`, if this epoch may become the best."""
        if not self._staging_directory or not self._observer:
            return
        weights = self._observer.find_scored_weights()
        if self._is_candidate_captured:
            self._is_candidate_captured = False
            return
        self._discard_candidate()
        # Copy on a tie too: a later report of this epoch may contain the loss that breaks it.
        if weights and (self.best_score is None or score[:2] <= self.best_score[:2]):
            self._candidate = _ModelCopy(copy_weights(weights, self._buffers), self._observer.capture_model())

    def end_epoch(self, epoch: int, score: Score, report: EpochReport) -> bool:
        """Add any new description of the model's input to `report`, and return whether `score` is a new best."""
        if self._observer:
            report.model_input = self._observer.end_epoch() or report.model_input
        if self.best_score is not None and score >= self.best_score:
            return False
        if self._unsaved:
            self._buffers = self._unsaved.weights
        self.best_score, self._best_epoch = score, epoch
        self._unsaved, self._candidate = self._candidate, None
        if self._observer:
            self._ambiguity = None if self._observer.is_overridden else self._observer.ambiguity
        return True

    def save_weights(self, report: EpochReport) -> None:
        """Write the best epoch's files, unless they are written already, and add them to `report`."""
        unsaved, self._unsaved = self._unsaved, None
        if self._staging_directory and unsaved and unsaved.weights:
            file_name, model_file_name = secrets.token_hex(8), secrets.token_hex(8)
            write_weights_file(unsaved.weights, self._staging_directory / file_name)
            unsaved.model.save(self._staging_directory / model_file_name)
            report.weights = SavedWeights(
                epoch=self._best_epoch, file_name=file_name, model_file_name=model_file_name, ambiguity=self._ambiguity
            )
            self._buffers = unsaved.weights

    def _discard_candidate(self) -> None:
        if self._candidate:
            self._buffers, self._candidate = self._candidate.weights, None
