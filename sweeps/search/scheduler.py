"""ASHA with promotion: selects the next job for a free worker, and the trials whose checkpoints are retained."""

import itertools
import math
import statistics
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from sweeps.search.failure_detection import FailureDetector, should_probe
from sweeps.search.repeats import FINALIST_COUNT, iter_due_trials
from sweeps.search.rungs import Bracket, Entry, Rung
from sweeps.search.sampler import Sampler
from sweeps.search.smoothing import WindowSelector
from sweeps.space.objective import Score, get_goal_sign
from sweeps.space.space import Params
from sweeps.storage.curve import choose_step_axis
from sweeps.storage.events import AxisChanged, Event, RungsLearned, WindowChanged
from sweeps.storage.state import Study, TrialRecord

# Under a time limit, a job starts only if this multiple of its trial's estimated remaining duration is left.
# The margin of new trials is larger, so that promotions get the remaining time.
NEW_TRIAL_MARGIN = 1.6
PROMOTION_MARGIN = 1.15
# The relative increase of every promotion quota when the first rung's rank reliability is 0.
MAX_QUOTA_INCREASE = 2 / 3
RETAINED_TRIALS_PER_RUNG = 12  # also the most trials of a rung's Pareto front that are promoted beyond its quota
WARM_START_COUNT = 30
MEASURED_TRIAL_COUNT = 20  # from which the duration of a new trial, and the step axis, are derived


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """A decision to train `trial` through epoch `stop`."""

    trial: int
    params: Params
    stop: int
    is_baseline: bool = False
    request_id: str | None = None
    first_trial: int | None = None  # whose configuration it repeats


class Scheduler:
    """Decides which trials start and which are promoted, from the state of `study` alone.

    Args:
        study: The trials so far.
        sampler: The source of new configurations.
        rungs: The epoch of each rung, followed by the last epoch.
        trials: The trial budget, or None for no limit.
        baseline: The parameters of trial 0, which trains in full.
        target: No new trial starts once one has reached this value of the metric.
        keep: The number of complete trials whose weights are retained.
        learn_rungs: Given the current rungs and the length of a complete trial, returns new rungs or None.
        adapts_window: Whether the smoothing window follows the measured noise, until the sweep first finishes.
        prunes_repeats: If False, every complete configuration gets every repeat.
    """

    def __init__(
        self,
        study: Study,
        sampler: Sampler,
        *,
        rungs: list[int],
        trials: int | None,
        baseline: Params | None = None,
        target: float | None = None,
        keep: int = 1,
        learn_rungs: Callable[[list[int], int], list[int] | None] = lambda rungs, length: None,
        adapts_window: bool = True,
        prunes_repeats: bool = True,
    ) -> None:
        self.study, self.sampler, self.eta = study, sampler, sampler.eta
        self.baseline, self.target, self.keep = baseline, target, keep
        self.trial_budget = math.inf if trials is None else trials
        self.bracket = Bracket(study, rungs)
        self.failure_detector = FailureDetector(study)
        self.is_space_exhausted = False
        self.pruned_trials: set[int] = set()  # paused trials that have lost their state, and get no promotion
        self._learn_rungs, self._prunes_repeats = learn_rungs, prunes_repeats
        self._window_selector = WindowSelector(study) if adapts_window and not study.has_finished else None

    def select_next_job(
        self, remaining_seconds: float = math.inf, blocked_trials: Container[int] = (), max_speculative_trials: int = 1
    ) -> Assignment | None:
        """Return the next job. None means that a running job must end first or, if none runs, that the sweep is over.

        Args:
            remaining_seconds: The time until training must end.
            blocked_trials: Trials that cannot run on this worker now. No other trial takes their promotions.
            max_speculative_trials: Once no new trial can start, the best trials are promoted speculatively until
                this many are running.
        """
        self.bracket.refresh()
        for trial in self.study.active.values():
            if trial.state == "pending" and trial.number not in blocked_trials:
                return Assignment(trial=trial.number, params=trial.params, stop=trial.stop_epoch)
        if job := self._select_queued_trial():
            return job
        can_start_trial = self._can_start_trial(remaining_seconds)
        if self.failure_detector.suspected_streak:
            return self._select_probe(can_start_trial, blocked_trials)
        if job := self._select_repeat(remaining_seconds, is_final=False):
            return job
        if can_start_trial and not self.is_space_exhausted:
            if job := self._select_promotion(remaining_seconds, blocked_trials) or self._create_trial():
                return job
            self.is_space_exhausted = True
        job = self._select_promotion(remaining_seconds, blocked_trials, is_closing=True)
        if not job and all(trial.first_trial is not None for trial in self.study.active.values()):
            return self._select_repeat(remaining_seconds, is_final=True)
        return job or self._select_speculative_promotion(remaining_seconds, blocked_trials, max_speculative_trials)

    def select_continuation(self, trial: TrialRecord, remaining_seconds: float) -> Assignment | None:
        """Decide at once for a trial that cannot wait at its rung, as ASHA's stopping variant does. None stops it.

        It continues if it is the best at that rung so far, is in the top 1/eta, is due for promotion anyway, or if
        the rung does not separate the trials.
        """
        self.bracket.refresh()
        for rung in self.bracket.rungs:
            if entry := rung.paused.get_entry(trial.number):
                is_leading = rung.entries.get_rank(entry) < max(1, len(rung.entries) // self.eta)
                is_leading |= self._is_finalist(rung, entry)
                is_promoted = (
                    is_leading or not rung.is_separating or self._is_promotable(rung, entry, False, remaining_seconds)
                )
                if is_promoted and self._can_complete(trial, remaining_seconds):
                    return self._promote_trial(trial)
        return None

    def get_remaining_candidates(self, remaining_seconds: float, max_speculative_trials: int) -> set[int] | None:
        """Return the trials that may still need a worker, or None while new trials or repeats can start."""
        can_start_trial = self._can_start_trial(remaining_seconds) and not self.is_space_exhausted
        if can_start_trial or self.study.repeat_count > 1 or self.study.queue or self.failure_detector.suspected_streak:
            return None
        candidates = set(self.study.active)
        for rung in self.bracket.rungs:
            quota = max(max_speculative_trials, self._get_promotion_quota(rung)) if rung.is_separating else math.inf
            candidates.update(
                entry.number
                for entry in rung.paused
                if rung.entries.get_rank(entry) < quota or self._is_finalist(rung, entry)
            )
        return candidates

    def iter_rule_changes(self, trial: TrialRecord) -> Iterator[Event]:
        """Yield the changes to the axis, the rungs and the window after a job of `trial`. Record each at once."""
        study, rungs = self.study, self.bracket.epochs
        if trial.state == "complete":
            previous_axis = study.axis
            if trial.history and "step" in trial.history[-1]:
                complete = (each.history for each in study.trials if each.state == "complete")
                histories = list(itertools.islice(complete, MEASURED_TRIAL_COUNT))
                axis = choose_step_axis(histories, rungs[-1], is_required=bool(study.objective.step))
                if bool(axis) != bool(previous_axis):
                    yield AxisChanged(axis=axis)
            if new_rungs := self._learn_rungs(rungs, round(study.get_progress(trial))):
                yield RungsLearned(rungs=new_rungs)
            if new_rungs or study.axis != previous_axis:
                self.bracket = Bracket(study, new_rungs or rungs)
        if self._window_selector and not study.objective.summary:
            window = self._window_selector.select_window()
            if window != study.objective.window:
                yield WindowChanged(window=window)

    def get_retained_trials(self) -> list[int]:
        """Return the trials whose checkpoints and paused processes may be needed, the most likely first."""
        self.bracket.refresh()
        limit = max(self.keep, RETAINED_TRIALS_PER_RUNG)
        paused = sorted(
            (rank, -rung.epoch, number)
            for rung in self.bracket.rungs
            for rank, (_, number) in enumerate(rung.paused[:limit])
        )
        ended = self.bracket.complete[: self.keep] + self.bracket.halted[:limit]
        confirmed = [finalist["trial"] for finalist in self.study.finalists[: self.keep]]
        confirmed += self.study.get_contending_trials(self.keep)
        if self._window_selector and not self.study.objective.summary:
            confirmed += self._window_selector.get_leading_trials(self.keep)
        return [*self.study.active, *(number for *_, number in paused), *(entry.number for entry in ended), *confirmed]

    def get_warm_start_configs(self) -> list[Params]:
        """Return configurations for another sweep, best first: the top WARM_START_COUNT and a sample of the rest."""
        self.bracket.refresh()
        standings = ((self.bracket.get_standing(trial, self.eta), trial.number) for trial in self.study.trials)
        best = [trial.number for trial in self.study.rank_trials()[:1]]
        numbers = dict.fromkeys(best + [number for _, number in sorted(entry for entry in standings if entry[0])])
        ranked = [self.study.trials[number].params for number in numbers]
        return ranked[:WARM_START_COUNT] + ranked[WARM_START_COUNT :: max(1, len(ranked) // WARM_START_COUNT)]

    def get_finish_reason(self) -> str:
        if self.is_space_exhausted:
            return "space"
        if self._is_target_reached():
            return "target"
        return "trials" if len(self.study.config_trials) >= self.trial_budget else "time"

    def _is_target_reached(self) -> bool:
        if self.target is None:
            return False
        threshold = Score(0, get_goal_sign(self.study.objective.goal) * self.target, math.inf)
        rungs = self.bracket.rungs if self.study.scores_best_value else []  # otherwise a score may still worsen
        leaderboards = [self.bracket.complete, *(rung.scores for rung in rungs)]
        return any(entries and entries[0].score <= threshold for entries in leaderboards)

    def _has_budget(self) -> bool:
        return len(self.study.config_trials) + len(self.study.queue) < self.trial_budget

    def _has_baseline(self) -> bool:
        return any(trial.is_baseline and self.study.is_eligible(trial) for trial in self.study.trials[:1])

    def _can_start_trial(self, remaining_seconds: float) -> bool:
        return self._has_budget() and not self._is_target_reached() and self._has_time_for_new_trial(remaining_seconds)

    def _select_queued_trial(self) -> Assignment | None:
        is_baseline_next = self.baseline is not None and self._has_budget() and not self.study.trials
        if not self.study.queue or is_baseline_next:
            return None
        request = next(iter(self.study.queue.values()))
        number = len(self.study.trials)
        return Assignment(trial=number, params=request.params, stop=self.study.epochs, request_id=request.id)

    def _select_repeat(self, remaining_seconds: float, *, is_final: bool) -> Assignment | None:
        study, is_timed = self.study, math.isfinite(remaining_seconds)
        if study.repeat_count == 1:
            return None
        for first in iter_due_trials(study, prunes=self._prunes_repeats, is_final=is_final, is_timed=is_timed):
            if sum(epoch["seconds"] for epoch in first.history) * PROMOTION_MARGIN <= remaining_seconds:
                params = first.unexpanded_params
                return Assignment(trial=len(study.trials), params=params, stop=study.epochs, first_trial=first.number)
        return None

    def _create_trial(self) -> Assignment | None:
        if self.baseline is not None and not self.study.trials:
            return Assignment(trial=0, params=self.baseline, stop=self.study.epochs, is_baseline=True)
        if (params := self.sampler.suggest_params(self.bracket)) is None:
            return None
        return Assignment(trial=len(self.study.trials), params=params, stop=self._get_next_rung_epoch(0))

    def _select_probe(self, can_start_trial: bool, blocked_trials: Container[int]) -> Assignment | None:
        """Train the configuration farthest from the failing ones through the epoch at which they failed."""
        streak = self.failure_detector.suspected_streak
        assert streak
        failing = [trial.params for trial in self.failure_detector.get_failing_trials(streak)]
        stop = self._get_next_rung_epoch(streak.epoch - 1)
        number = len(self.study.trials)
        params = self.sampler.suggest_distant_params(self.study, failing) if can_start_trial else None
        if params is None:
            paused = [self.study.trials[n] for rung in self.bracket.rungs if rung.epoch < stop for _, n in rung.paused]
            if not paused:
                return None
            trial = max(paused, key=lambda trial: self.sampler.compute_distance(trial.params, failing))
            number, params = trial.number, trial.params
        distance = self.sampler.compute_distance(params, failing)
        if number in blocked_trials or not should_probe(streak, len(failing), distance):
            return None
        return Assignment(trial=number, params=params, stop=stop)

    def _select_promotion(
        self, remaining_seconds: float, blocked_trials: Container[int], *, is_closing: bool = False
    ) -> Assignment | None:
        """`is_closing` means that no more trials will start."""
        is_urgent = is_closing and not self._has_time_for_new_trial(remaining_seconds)
        for rung in reversed(self.bracket.rungs):
            is_final = is_urgent or (is_closing and self._is_rung_final(rung, remaining_seconds))
            trial = self._find_promotable_trial(rung, is_final, remaining_seconds)
            if trial and trial.number not in blocked_trials:
                return self._promote_trial(trial)
        if is_closing and not self.study.active and not any(trial.state == "complete" for trial in self.study.trials):
            # No trial has the time to complete, so the leading one trains until the deadline.
            leader = self._get_leading_trial()
            return self._promote_trial(leader) if leader and leader.number not in blocked_trials else None
        return None

    def _select_speculative_promotion(
        self, remaining_seconds: float, blocked_trials: Container[int], max_count: int
    ) -> Assignment | None:
        """Promote a top trial beyond the quota, unless it is behind the running trials and would delay the end."""
        active = self.study.active.values()
        if not 0 < len(active) < max_count:
            return None
        min_stop_epoch = min(self._get_next_rung_epoch(self._get_current_progress(trial)) for trial in active)
        candidates = sorted(
            (rung.entries.get_rank(entry), -rung.epoch, entry.number)
            for rung in self.bracket.rungs
            if self._get_next_rung_epoch(rung.epoch) >= min_stop_epoch
            for entry in rung.paused[:max_count]
        )
        for rank, _, number in candidates:
            trial = self.study.trials[number]
            if rank < max_count and self._can_complete(trial, remaining_seconds) and number not in blocked_trials:
                return self._promote_trial(trial)
        return None

    def _find_promotable_trial(self, rung: Rung, is_final: bool, remaining_seconds: float) -> TrialRecord | None:
        for entry in rung.paused:
            if not self._is_promotable(rung, entry, is_final, remaining_seconds):
                break
            if self._can_complete(trial := self.study.trials[entry.number], remaining_seconds):
                return trial
        # A metric that is still NaN ranks last. One such trial tests whether it may yet become finite.
        if rung.paused and rung.paused[-1].number in rung.undefined_trials:
            trial = self.study.trials[rung.paused[-1].number]
            is_probe = rung is self.bracket.rungs[0] and not rung.undefined_trials - {n for _, n in rung.paused}
            if (is_probe or rung.has_recovered_trial) and self._can_complete(trial, remaining_seconds):
                return trial
        return None

    def _get_promotion_quota(self, rung: Rung) -> int:
        """Return 1/eta of all trials for the first rung that prunes, 1/eta² for the next, and so on."""
        rungs = self.bracket.rungs
        # If the metric first appears in a later epoch, no trial pauses at the lowest rungs. They do not count.
        start = next(i for i, lower in enumerate(rungs) if lower.paused or lower.score_pairs or lower is rung)
        first = next(i for i, lower in enumerate(rungs) if (i >= start and not lower.is_uninformative) or lower is rung)
        # Only one uninformative rung shifts the quotas, since each shift multiplies the sweep's cost by up to eta.
        level = rungs.index(rung) - min(first, start + 1) + 1
        # A baseline trains in full, which already bounds the loss from unreliable rungs.
        factor = 1 if self._has_baseline() else 1 + MAX_QUOTA_INCREASE * (1 - self.bracket.rank_reliability[first])
        return math.floor(len(rungs[first].entries) * factor / self.eta**level + 1e-9)

    def _is_promotable(self, rung: Rung, entry: Entry, is_final: bool, remaining_seconds: float) -> bool:
        """`is_final` means that no more trials can reach `rung`."""
        rungs = self.bracket.rungs
        rank, quota = rung.entries.get_rank(entry), self._get_promotion_quota(rung)
        awaits_evidence = not rung.score_pairs and not rung.promoted.isdisjoint(self.study.active)
        promotes_all = not rung.is_separating and not awaits_evidence
        if rung.is_uninformative or (is_final and (self._is_finalist(rung, entry) or promotes_all)):
            return True
        # Later trials often outrank the current best, so long jobs use half of their quota until the rung is final.
        # Under a time limit the full quota applies until some trial measures the duration of the last epochs.
        is_long_job = (
            rung is not next(each for each in rungs if not each.is_uninformative)
            or rung is rungs[-1]
            or self._has_baseline()
        )
        needs_timing = math.isfinite(remaining_seconds) and not self._has_started_last_job()
        if is_long_job and not is_final and not needs_timing:
            quota //= 2
        if rung is rungs[-1]:  # the last job costs the most, so the quota also bounds promotions, except ties
            promoted_count = sum(
                rung.entries.get_entry(number) != entry._replace(number=number) for number in rung.promoted
            )
            return max(rank, promoted_count) < quota and not self._is_worse_than_baseline(rung, entry)
        return rank < quota

    def _is_finalist(self, rung: Rung, entry: Entry) -> bool:
        """Return whether the trial is promoted regardless of the quota, once no more trials can reach `rung`."""
        study, rank = self.study, rung.entries.get_rank(entry)
        if not study.objective.other_goals or entry.score.violation:
            return rank == 0 or (study.repeat_count > 1 and rank < FINALIST_COUNT)
        # An objective that is reported only after training may put any trial on the front.
        is_unknown = not study.objective.goals.keys() <= study.trials[entry.number].all_metrics.keys()
        return rank == 0 or is_unknown or (entry.score.value == 0 and rank < RETAINED_TRIALS_PER_RUNG)

    def _is_worse_than_baseline(self, rung: Rung, entry: Entry) -> bool:
        baseline_score = self.bracket.get_score(self.study.trials[0], rung.epoch)
        return self._has_baseline() and baseline_score is not None and baseline_score < entry.score

    def _has_started_last_job(self) -> bool:
        active = self.study.active.values()
        return bool(self.bracket.complete) or any(trial.stop_epoch >= self.study.epochs for trial in active)

    def _is_rung_final(self, rung: Rung, remaining_seconds: float) -> bool:
        lower_rungs = (other for other in self.bracket.rungs if other.epoch < rung.epoch)
        return all(trial.stop_epoch > rung.epoch for trial in self.study.active.values()) and not any(
            self._find_promotable_trial(other, True, remaining_seconds) for other in lower_rungs
        )

    def _promote_trial(self, trial: TrialRecord) -> Assignment:
        stop = self._get_next_rung_epoch(max(trial.stop_epoch, self._get_current_progress(trial)))
        return Assignment(trial=trial.number, params=trial.params, stop=stop)

    def _get_current_progress(self, trial: TrialRecord) -> float:
        return self.study.get_progress(trial, trial.current_epoch)

    def _get_next_rung_epoch(self, epoch: float) -> int:
        return next((rung.epoch for rung in self.bracket.rungs if rung.epoch > epoch), self.study.epochs)

    def _get_leading_trial(self) -> TrialRecord | None:
        """Return the best paused trial of the highest rung that has one."""
        return next(
            (self.study.trials[rung.paused[0].number] for rung in self.bracket.rungs[::-1] if rung.paused), None
        )

    def _estimate_remaining_seconds(self, trial: TrialRecord) -> float:
        epoch_count, progress = trial.current_epoch, self._get_current_progress(trial)
        last_epoch = round(self.study.epochs * epoch_count / progress) if progress >= 1 else self.study.epochs
        return self.study.estimate_seconds(trial, epoch_count, last_epoch)

    def _can_complete(self, trial: TrialRecord, remaining_seconds: float) -> bool:
        has_time = self._estimate_remaining_seconds(trial) * PROMOTION_MARGIN <= remaining_seconds
        return has_time and trial.number not in self.pruned_trials

    def _has_time_for_new_trial(self, remaining_seconds: float) -> bool:
        recent = [trial for trial in self.study.trials[-MEASURED_TRIAL_COUNT:] if trial.history]
        if math.isinf(remaining_seconds) or not recent:
            return remaining_seconds > 0
        median_seconds = statistics.median(self.study.estimate_seconds(trial, 0, self.study.epochs) for trial in recent)
        leader_seconds = self._estimate_remaining_seconds(leader) if (leader := self._get_leading_trial()) else 0.0
        repeat_seconds = median_seconds * (self.study.repeat_count - 1)
        return (max(median_seconds, leader_seconds) + repeat_seconds) * NEW_TRIAL_MARGIN <= remaining_seconds
