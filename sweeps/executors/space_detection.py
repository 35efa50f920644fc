"""Records what an Optuna objective asks for, and keeps the sweep's space up to date with it."""

from sweeps.protocol.job import EpochReport
from sweeps.search.scheduler import Scheduler
from sweeps.search.space_learning import SpaceLearner
from sweeps.storage.codec import encode_space
from sweeps.storage.events import SpaceLearned, TrialDescribed
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import TrialRecord


class SpaceDetector:
    """Has no effect on a sweep whose space is declared."""

    def __init__(self, recorder: Recorder, scheduler: Scheduler) -> None:
        self._recorder, self._scheduler = recorder, scheduler
        self._fixed_names = scheduler.sampler.fixed_names
        self._learner = SpaceLearner(self._fixed_names or ())

    def get_tentative_names(self, trial: TrialRecord) -> frozenset[str]:
        """Return the names whose values `trial` replaces if they are outside the range that it asks for."""
        if self._fixed_names is None or trial.trains_in_full:
            return frozenset()
        return frozenset(trial.proposed_params).difference(trial.used_params, self._fixed_names)

    def record_report(self, trial: TrialRecord, report: EpochReport) -> None:
        for name, (_, parameter) in report.params.items():
            self._learner.record_range(name, parameter)
        params = {name: value for name, (value, _) in report.params.items() if name not in trial.used_params}
        if params or report.user_attrs:
            self._recorder.record_event(TrialDescribed(trial=trial.number, params=params, user_attrs=report.user_attrs))

    def update_space(self, trial: TrialRecord) -> None:
        """Call after the last report of a job is recorded."""
        sampler = self._scheduler.sampler
        if space := self._learner.update_space(sampler.space, self._recorder.study, trial):
            self._recorder.record_event(SpaceLearned(space=encode_space(space)))
            sampler.set_space(space)
            self._scheduler.is_space_exhausted = False
