"""Successive halving over repeats: selects the complete configuration that gets another seed or fold."""

import math
from collections.abc import Iterator

from sweeps.search.rungs import compute_rung_epochs
from sweeps.storage.state import Study, TrialRecord

REPEAT_ETA = 2
FINALIST_COUNT = 3  # at least this many configurations get every repeat


def iter_due_trials(study: Study, *, prunes: bool, is_final: bool, is_timed: bool) -> Iterator[TrialRecord]:
    """Yield the first trial of each configuration whose next repeat may start, the most urgent first.

    Args:
        study: The trials so far.
        prunes: If False, every configuration gets every repeat.
        is_final: Whether no other configuration will complete. Each rung then waits for those below it.
        is_timed: Whether a deadline may end the sweep before that, so that the leaders are promoted meanwhile.
    """
    rungs = compute_rung_epochs(1, REPEAT_ETA, study.repeat_count)
    losses = {trial.number: study.get_repeat_losses(trial) for trial in study.config_trials if not trial.is_retired}
    trials = [study.trials[number] for number, values in losses.items() if values and math.inf not in values]
    for trial in trials:
        started_count = len(trial.further_trials) + 1
        if started_count < rungs[-1] and (started_count not in rungs or trial.trains_in_full or not prunes):
            yield trial

    def find_promotable_trials(index: int, quota: int) -> list[TrialRecord]:
        count = rungs[index]
        entries = [trial for trial in trials if len(losses[trial.number]) >= count]
        entries.sort(key=lambda trial: math.fsum(losses[trial.number][:count]))  # the same repeats of each
        return [trial for trial in entries[:quota] if len(trial.further_trials) + 1 == count]

    indices = range(len(rungs) - 1)
    for index in indices if is_final else ():
        if any(rungs[index] >= trial.repeat + 1 for trial in study.active.values() if trial.first_trial is not None):
            break
        yield from (
            promotable := find_promotable_trials(index, max(FINALIST_COUNT, len(trials) // REPEAT_ETA ** (index + 1)))
        )
        if promotable:
            return
    for index in reversed(indices) if is_timed else ():
        yield from find_promotable_trials(index, max(1, len(trials) // REPEAT_ETA ** (index + 2)))
