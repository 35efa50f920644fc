"""The rungs of successive halving (Li et al., 2020)."""

import bisect
import heapq
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sweeps.search.ranking import WORST_SCORE, compute_rank_correlation
from sweeps.space.objective import Score
from sweeps.space.pareto import rank_points
from sweeps.storage.curve import Curve, measure_noise
from sweeps.storage.state import Study, TrialRecord

LEARNED_RUNG_COUNT = 3
# Rank reliability rises linearly from 0 to 1 between these rank correlations.
MIN_CORRELATION, MAX_CORRELATION = 0.4, 0.7
# The prior of the rank correlation, and its weight as a number of trials.
PRIOR_CORRELATION, PRIOR_WEIGHT = 0.3, 4
MIN_SCORE_PAIRS, CONCLUSIVE_SCORE_PAIRS, MAX_SCORE_PAIRS = 3, 15, 60
# A rung has a signal at this ratio of its spread to its noise, or of its rank correlation to the standard error.
MIN_SPREAD_RATIO, MIN_Z_SCORE = 2, 2.5
MIN_SPREAD_FRACTION = 0.1
NOISE_SAMPLE_SIZE = 10  # of trials, and of each one's reports


class Entry(NamedTuple):
    score: Score
    number: int  # of the trial


def compute_rung_epochs(min_epochs: int, eta: float, epochs: int) -> list[int]:
    """Return min_epochs, min_epochs × eta, min_epochs × eta², ..., followed by `epochs`."""
    rungs, epoch = [], float(min_epochs)
    while epoch < epochs:
        rungs.append(int(epoch))
        epoch = max(epoch * eta, int(epoch) + 1)
    return [*rungs, epochs]


def learn_rung_epochs(rungs: list[int] | None, length: int, first_rung: int | None, eta: float) -> list[int] | None:
    """Return new rungs if a complete trial of `length` reports needs them. `rungs` is None before the first one."""
    if rungs is None:
        return compute_rung_epochs(first_rung or max(1, round(length / eta**LEARNED_RUNG_COUNT)), eta, length)
    if length < 2 * rungs[-1]:
        return None
    # The length is a searched parameter. The existing rungs remain, since trials are paused at them.
    return rungs[:-1] + compute_rung_epochs(max(rungs[-1], first_rung or 0), eta, length)


class Leaderboard(list[Entry]):
    """Trials sorted by score, best first."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        super().__init__(sorted(entries))
        self._entries = {entry.number: entry for entry in self}

    def set_score(self, number: int, score: Score | None) -> None:
        """Insert or move a trial. A score of None removes it."""
        if previous := self._entries.pop(number, None):
            del self[bisect.bisect_left(self, previous)]
        if score:
            bisect.insort(self, self._entries.setdefault(number, Entry(score, number)))

    def get_entry(self, number: int) -> Entry | None:
        return self._entries.get(number)

    def get_rank(self, entry: Entry) -> float:
        """Return the number of better entries. Tied entries share their mean rank, or rank 0 if they are the best."""
        first = bisect.bisect_left(self, (entry.score, -1))
        last = max(first, bisect.bisect_left(self, (entry.score, math.inf)) - 1)
        return (first + last) / 2 if first else 0


class Rung:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.scores, self.paused = Leaderboard(), Leaderboard()
        self.entries = self.scores  # with several objectives, this and `paused` are ordered by dominance instead
        self.promoted: set[int] = set()
        self.undefined_trials: set[int] = set()  # whose metric was still NaN here
        self.score_pairs: dict[int, tuple[Score, Score]] = {}  # of promoted trials: here, and from here to the next
        self.is_separating = False  # only then may it prune

    @property
    def is_tied(self) -> bool:
        return len(self.scores) >= MIN_SCORE_PAIRS and self.scores[0].score == self.scores[-1].score

    @property
    def is_uninformative(self) -> bool:
        """Whether it does not separate the trials, and more trials are unlikely to change that."""
        return not self.is_separating and (self.is_tied or len(self.score_pairs) >= CONCLUSIVE_SCORE_PAIRS)

    @property
    def has_recovered_trial(self) -> bool:
        """Whether a trial's metric was still NaN here, and became finite before the next rung."""
        return any(score == WORST_SCORE != later for score, later in self.score_pairs.values())

    def compute_spread(self) -> float:
        return _compute_spread([score.value for score, _ in self.scores if score != WORST_SCORE])

    def get_changes(self) -> list[float]:
        """Return how much the score of each promoted trial changed until the next rung."""
        return [later.value - score.value for score, later in self._get_finite_pairs()]

    def has_signal(self, study: Study) -> bool:
        """Return whether the scores differ by more than their noise.

        Either their ranks persist more than chance explains, or their spread is a multiple of the noise within the
        curves and of the spread of their later changes. Too few trials to tell need only exceed the noise.
        """
        pairs, spread = self._get_finite_pairs(), self.compute_spread()
        keeps_ranks = bool(pairs)
        if len(pairs) >= MIN_SCORE_PAIRS:
            correlation = compute_rank_correlation(*zip(*pairs, strict=True))
            keeps_ranks = math.isclose(correlation, 1)
            is_significant = correlation >= max(MIN_CORRELATION, MIN_Z_SCORE / math.sqrt(len(pairs) - 1))
            if is_significant or (keeps_ranks and 1 / math.factorial(len(pairs)) < 0.01):
                return True
        is_stable = len(pairs) >= MIN_SCORE_PAIRS and spread > MIN_SPREAD_RATIO * _compute_spread(self.get_changes())
        if not (is_stable or (keeps_ranks and not _is_negligible(spread, self))):
            return False
        return spread > MIN_SPREAD_RATIO * 2 * self._measure_score_noise(study)  # a spread is two deviations

    def _measure_score_noise(self, study: Study) -> float:
        """Return the standard deviation of a score, from the curves of the latest promoted trials after this rung."""
        trials = [study.trials[number] for number in heapq.nlargest(NOISE_SAMPLE_SIZE, self.score_pairs)]
        starts = [study.count_epochs(trial, self.epoch) - 1 for trial in trials]
        curves = [
            trial.curve.values[start : start + NOISE_SAMPLE_SIZE] for trial, start in zip(trials, starts, strict=True)
        ]
        total = math.hypot(*(measure_noise(values) * math.sqrt(len(values)) for values in curves))
        return total / math.sqrt(max(1, sum(map(len, curves))) * min(study.objective.window, self.epoch))

    @property
    def is_reversed(self) -> bool:
        """Whether the promoted trials that lead here fall behind by the next rung, more than chance explains."""
        pairs = self._get_finite_pairs()
        correlation = compute_rank_correlation([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        return correlation * math.sqrt(max(0, len(pairs) - 1)) <= -MIN_Z_SCORE

    def compute_rank_reliability(self, *, keeps_best: bool) -> float:
        """Return how well the ranks of the promoted trials predict their ranks at the next rung, from 0 to 1.

        With `keeps_best`, a trial's score at the next rung is the better of each pair, unless it has diverged.
        """
        pairs = [
            (score, min(score, later) if keeps_best and later != WORST_SCORE else later)
            for score, later in self._get_recent_pairs()
        ]
        weight = max(0, len(pairs) - 2)  # two trials always correlate perfectly
        measured = compute_rank_correlation([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        correlation = (measured * weight + PRIOR_CORRELATION * PRIOR_WEIGHT) / (weight + PRIOR_WEIGHT)
        return min(1, max(0, (correlation - MIN_CORRELATION) / (MAX_CORRELATION - MIN_CORRELATION)))

    def _get_finite_pairs(self) -> list[tuple[Score, Score]]:
        return [pair for pair in self._get_recent_pairs() if WORST_SCORE not in pair]

    def _get_recent_pairs(self) -> list[tuple[Score, Score]]:
        return [self.score_pairs[number] for number in heapq.nlargest(MAX_SCORE_PAIRS, self.score_pairs)]


def _is_negligible(spread: float, rung: Rung) -> bool:
    """Return whether `spread` is small beside the progress that trials make after `rung`, as it is before training."""
    return spread < MIN_SPREAD_FRACTION * abs(statistics.median(rung.get_changes() or [0]))


def _compute_spread(values: Sequence[float]) -> float:
    """Return the range of the central two thirds, which is about two standard deviations."""
    ordered = sorted(values)
    return ordered[-1 - len(ordered) // 6] - ordered[len(ordered) // 6] if ordered else 0.0


class Bracket:
    """The rank of each trial of `study` at each rung. `epochs` ends with the last epoch, which is not a rung."""

    def __init__(self, study: Study, epochs: list[int]) -> None:
        self.study, self.epochs = study, epochs
        self.rungs = [Rung(epoch) for epoch in epochs[:-1]]
        self.complete = Leaderboard()
        self.halted = Leaderboard()  # failed or stopped trials, which the user may resume
        self.rank_reliability = [0.0] * len(self.rungs)
        self._pareto_scores: dict[int, dict[int, Score]] = {}  # by epoch, then by trial
        self._applied_change_count = 0
        self.refresh()

    def refresh(self) -> None:
        """Apply the changes to the study since the last call."""
        if changed := set(self.study.state_changes[self._applied_change_count :]):
            for number in changed:
                if self.study.trials[number].first_trial is None:
                    self._update_trial(self.study.trials[number])
            self._assess_rungs()
            if self.study.objective.other_goals:
                self._rank_by_dominance()
        self._applied_change_count = len(self.study.state_changes)

    def get_score(self, trial: TrialRecord, epoch: int) -> Score | None:
        """Return the key that orders `trial` at `epoch`. With several objectives, its value is the index of a front."""
        if self.study.objective.other_goals:
            return self._pareto_scores.get(epoch, {}).get(trial.number)
        return self.study.get_rung_score(trial, epoch)

    def get_standing(self, trial: TrialRecord, eta: float) -> tuple[float, ...] | None:
        """Return a sort key: the highest rung that the trial's ranks qualify it for, then its score there."""
        if trial.first_trial is not None:  # configurations are compared on the same repeat
            return None
        if not self.study.is_eligible(trial):
            return (math.inf,)
        standing = None
        for index, epoch in enumerate(self.epochs):
            if not self.study.has_reached(trial, epoch) or not (score := self.get_score(trial, epoch)):
                break
            standing = (-index, *score)
            if index == len(self.rungs) or self.rungs[index].is_uninformative:
                continue
            entries = self.rungs[index].entries
            if entries.get_rank(Entry(score, trial.number)) >= max(1, len(entries) // eta):
                break
        return standing

    def _rank_by_dominance(self) -> None:
        study = self.study
        trials = list(filter(study.is_eligible, study.trials))
        for epoch, rung in zip(self.epochs, [*self.rungs, None], strict=True):
            trials = [trial for trial in trials if study.has_reached(trial, epoch)]
            scores = {trial.number: score for trial in trials if (score := study.get_rung_score(trial, epoch))}
            points = {n: study.get_point(study.trials[n], epoch) for n, score in scores.items() if not score.violation}
            scores |= {number: Score(0, *rank) for number, rank in rank_points(points).items()}
            self._pareto_scores[epoch] = scores
            if rung:
                rung.entries = Leaderboard(Entry(scores.get(n, WORST_SCORE), n) for _, n in rung.scores)
                rung.paused = Leaderboard(Entry(scores.get(n, WORST_SCORE), n) for _, n in rung.paused)

    def _assess_rungs(self) -> None:
        """The first rung with a signal separates the trials, and so does each later one at which they do not tie.

        Untrained models keep their ranks too, so a signal does not count below a rung that precedes training.
        """
        first, spread = len(self.rungs), 0.0
        for index, rung in enumerate(self.rungs):
            spread = max(spread, rung.compute_spread())
            if rung.has_signal(self.study):
                first = min(first, index)
            elif _is_negligible(spread, rung):
                first = len(self.rungs)
        for index, rung in enumerate(self.rungs):
            rung.is_separating = index >= first and not rung.is_tied
            self.rank_reliability[index] = rung.compute_rank_reliability(
                keeps_best=self.study.objective.summary in (None, "best")
            )
        if first < len(self.rungs) and self.rungs[0].is_uninformative:  # it has been measured on unselected trials
            self.rank_reliability[first] = 1

    def _update_trial(self, trial: TrialRecord) -> None:
        study, number = self.study, trial.number
        is_complete = trial.state == "complete"
        self.complete.set_score(number, trial.score if is_complete and study.is_eligible(trial) else None)
        self.halted.set_score(number, trial.score or WORST_SCORE if trial.state in ("failed", "stopped") else None)
        # The baseline and queued trials always train in full, so they must not use up a promotion quota.
        is_ranked = not trial.trains_in_full and study.is_eligible(trial)
        # A trial pauses after stop_epoch if it has not reported the metric until then.
        last_epoch = max(trial.stop_epoch, study.get_progress(trial, trial.current_epoch))
        progress = study.get_progress(trial)
        reached = [rung for rung in self.rungs if rung.epoch <= last_epoch]
        paused_rung = reached[-1] if reached and trial.state == "paused" else None
        for rung, next_epoch in zip(self.rungs, self.epochs[1:], strict=True):
            is_paused = rung is paused_rung
            is_promoted = not is_paused and last_epoch > rung.epoch <= progress
            score = None
            if is_paused or is_promoted or is_complete:  # the metric may have been NaN so far
                score = study.get_rung_score(trial, rung.epoch) or WORST_SCORE
            rung.undefined_trials.discard(number)
            if score == WORST_SCORE:
                rung.undefined_trials.add(number)
            # A trial that was promoted while it violated a requirement keeps its entry. Otherwise each trial
            # behind it would be promoted in turn.
            keeps_entry = is_complete and score and score.violation and not trial.trains_in_full
            rung.scores.set_score(number, score if is_ranked or keeps_entry else None)
            rung.paused.set_score(number, score if is_ranked and is_paused else None)
            rung.promoted.discard(number)
            if score and is_ranked and is_promoted:
                rung.promoted.add(number)
            rung.score_pairs.pop(number, None)
            if score and is_promoted:
                start, stop = study.count_epochs(trial, rung.epoch), study.count_epochs(trial, next_epoch)
                later_score = WORST_SCORE if trial.state == "diverged" else None
                if progress >= next_epoch or is_complete:  # without the earlier values, whose noise both would share
                    later = Curve(study.objective, trial.history[start:stop]).get_best()
                    later_score = later.score if later else None
                if later_score:
                    rung.score_pairs[number] = score, later_score
