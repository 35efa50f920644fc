"""Detects that a pause or a concurrent trial has changed a result, and switches the sweep to a mode that avoids it.

A suspended process keeps its ports and locks, while its clocks and its peers' timeouts run on. A result that this may
explain is not recorded: the trial runs again without the suspected cause. The mode changes only if the result does.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from sweeps import console
from sweeps.executors.devices import Device
from sweeps.executors.worker_pool import Process, WorkerPool
from sweeps.protocol.job import EpochReport, Failure, JobResult
from sweeps.protocol.messages import ProcessMessage
from sweeps.storage.curve import get_progress
from sweeps.storage.events import Epoch, ModeChanged, Outcome, SchedulingMode
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import TrialRecord

# By mode. A shorter pause is only the round trip to the driver, and is ignored.
MIN_PAUSE_SECONDS = {"pausing": 0.1, "stopping": 1, "serial": 1}
# Short trials are verified until those that were really short have cost this fraction of the sweep's training time.
MAX_VERIFICATION_FRACTION = 0.05
# A job may be waiting for a paused trial's lock after this multiple of the longest interval between messages.
STALL_FACTOR, MIN_STALL_SECONDS = 3, 3
CONFLICT_PATTERN = re.compile(
    r"EADDRINUSE|already (in use|running)|BlockingIOError|temporarily unavailable|(\b|file)lock(ed|file)?\b",
    re.IGNORECASE,
)
MODE_DESCRIPTIONS = {
    "stopping": "The sweep no longer pauses trials: at each rung, a trial either continues or stops.",
    "serial": "The sweep now runs one trial at a time on each machine: at each rung, it either continues or stops.",
}


@dataclass
class _Attempt:
    """What has been observed of one trial in one process."""

    process: Process
    training_seconds: float = 0.0
    paused_seconds: float = 0.0
    pause_start_time: float | None = None
    pause_epoch: int | None = None  # of the latest pause that counts
    first_report_time: float | None = None
    has_concurrent_trial: bool = False  # on its host, at any time
    locked_paths: frozenset[str] = frozenset()  # at its latest pause
    awaited_paths: set[str] = field(default_factory=set)  # locked by trials that were evicted when it stalled


@dataclass(frozen=True, kw_only=True)
class _Suspect:
    """A result that is withheld until its trial has run again."""

    cause: Literal["pause", "conflict", "possible_conflict"]
    attempt: _Attempt
    values: list[float | None]  # of the metric, by epoch
    failure: Failure | None  # None if the trial ended early
    checkpoint_epoch: int


class PausePolicy:
    """The tuner passes it every dispatch, message and outcome, and asks it which jobs may start."""

    def __init__(self, recorder: Recorder, pool: WorkerPool) -> None:
        self._recorder, self._study, self._pool = recorder, recorder.study, pool
        self._attempts: dict[int, _Attempt] = {}  # the latest of each trial
        self._suspects: dict[int, _Suspect] = {}  # by trial
        self._genuine_signatures: set[str] = set()
        self._unreproduced_counts: Counter[tuple[str, str]] = Counter()  # by cause and signature
        self._verification_seconds = 0.0
        self._max_interval_seconds = 0.0
        self._can_coexist = False  # two trials have been seen training on one host at once

    @property
    def can_pause(self) -> bool:
        return self._study.mode == "pausing"

    @property
    def isolated_trials(self) -> set[int]:
        """The trials whose next job must be alone on its host."""
        return {number for number, suspect in self._suspects.items() if suspect.cause != "pause"}

    def get_exclusive_hosts(self) -> set[Device]:
        """Return the hosts on which no job may start until every process has exited.

        One possible conflict leaves the hosts open. A second closes them, or each failure would start a new trial.
        """
        if self._study.mode != "serial" and not self._suspects:
            return set()
        isolated = self.isolated_trials
        has_conflict = any(suspect.cause == "conflict" for suspect in self._suspects.values())
        if self._study.mode == "serial" or has_conflict or len(isolated) > 1:
            return {worker.host for worker in self._pool.workers.values()}
        return {process.owner.host for process in self._pool.processes.values() if process.trial in isolated}

    def get_stop_epoch(self, number: int, stop_epoch: int) -> int:
        """Return where the trial's next job stops. One that ended early runs again to its end."""
        suspect = self._suspects.get(number)
        return self._study.epochs if suspect and not suspect.failure else stop_epoch

    def get_save_epoch(self, number: int) -> int | None:
        """Return the epoch of the checkpoint that the trial lost by running again, which --retry-failed may need."""
        return suspect.checkpoint_epoch if (suspect := self._suspects.get(number)) else None

    def evict_blocking_trials(self, now: float) -> list[float]:
        """Evict the paused trials that another trial may be waiting for, and return when to check again."""
        pool, deadlines = self._pool, []
        hosts = self.get_exclusive_hosts()
        if self.isolated_trials and not any(process.job for process in pool.processes.values()):
            hosts = {worker.host for worker in pool.workers.values()}
        for process in [process for host in hosts for process in pool.get_processes(host, "paused", "idle")]:
            pool.evict_process(process)
        holders = [(p, paths) for p, paths in self._get_paused_locks() if paths]
        for holder, paths in holders:
            if any(other is not holder and other.owner.host is holder.owner.host for other, _ in holders):
                continue  # if two trials hold locks at once, each has its own
            for process in pool.get_processes(holder.owner.host, "running"):
                deadlines.append(
                    process.last_message_time + max(MIN_STALL_SECONDS, STALL_FACTOR * self._max_interval_seconds)
                )
                if deadlines[-1] <= now and process.trial is not None:
                    self._attempts[process.trial].awaited_paths |= paths
                    pool.evict_process(holder)
        return deadlines

    def _get_paused_locks(self) -> list[tuple[Process, frozenset[str]]]:
        paused = [process for process in self._pool.processes.values() if process.state == "paused"]
        return [(p, self._attempts[p.trial].locked_paths) for p in paused if p.trial is not None]

    def _get_concurrent_attempts(self, process: Process) -> list[_Attempt]:
        others = [p for p in self._pool.get_processes(process.owner.host) if p is not process and p.is_started]
        return [self._attempts[other.trial] for other in others if other.trial in self._attempts]

    def record_dispatch(self, process: Process, now: float) -> None:
        """Call when `process` has been sent its job."""
        assert process.job
        attempt = self._attempts.get(process.job.trial)
        if attempt and attempt.process is process and attempt.pause_start_time is not None:
            if (seconds := now - attempt.pause_start_time) >= MIN_PAUSE_SECONDS[self._study.mode]:
                attempt.paused_seconds += seconds
                attempt.pause_epoch = process.job.start_epoch
            attempt.pause_start_time = None
        else:
            attempt = self._attempts[process.job.trial] = _Attempt(process)
        for other in self._get_concurrent_attempts(process):
            attempt.has_concurrent_trial = other.has_concurrent_trial = True

    def record_message(self, process: Process, message: ProcessMessage, now: float) -> None:
        """Call before the pool records `message`."""
        if process.state != "running" or process.trial is None:
            return
        attempt, payload = self._attempts[process.trial], message.payload
        if not attempt.awaited_paths:
            self._max_interval_seconds = max(self._max_interval_seconds, now - process.last_message_time)
        attempt.training_seconds += sum(epoch["seconds"] for epoch in message.report.epochs)
        if message.report.epochs and not message.is_last and not self._can_coexist:
            self._detect_coexistence(attempt, now)
        if isinstance(payload, JobResult) and payload.process_state == "idle":
            self._can_coexist = True  # with `reuse_process`, a job may send nothing else
        if isinstance(payload, JobResult) and payload.process_state == "paused":
            attempt.pause_start_time, attempt.locked_paths = now, payload.locked_paths
        if self._can_coexist and self._suspects:
            self._suspects = {n: each for n, each in self._suspects.items() if each.cause != "possible_conflict"}

    def _detect_coexistence(self, attempt: _Attempt, now: float) -> None:
        """A running trial may have released its locks since its last report, so that report must be the later one."""
        if attempt.first_report_time is None:
            attempt.first_report_time = now
        self._can_coexist = any(
            other.process.state == "paused" or (other.first_report_time or 0) > attempt.first_report_time
            for other in self._get_concurrent_attempts(attempt.process)
        )

    def review_outcome(
        self, trial: TrialRecord, report: EpochReport, outcome: Outcome, failure: Failure | None
    ) -> Outcome:
        """Return "restart" if `outcome` must be verified, or else `outcome`. Call before `report` is recorded."""
        if not (attempt := self._attempts.get(trial.number)) or outcome in ("cancelled", "crowded", "restart"):
            return outcome
        epochs = trial.history[: trial.current_epoch] + report.epochs
        values = [epoch["metrics"].get(self._study.objective.metric) for epoch in epochs]
        if outcome == "paused" and (paths := attempt.locked_paths & attempt.awaited_paths):
            self._switch_mode("serial", trial, f"waited for another trial's lock on {min(paths)}")
        previous = None if outcome == "lost" else self._suspects.pop(trial.number, None)
        if previous and outcome != "stopped":
            self._compare_results(trial, previous, values, failure if outcome == "failed" else None)
        cause = None
        if failure and outcome in ("failed", "lost") and failure.signature not in self._genuine_signatures:
            cause = self._find_failure_cause(attempt, failure, is_final=outcome == "failed")
        elif outcome == "complete" and epochs and self._is_length_suspect(attempt, epochs[-1]):
            cause = "pause"
        if not cause:
            return outcome
        self._suspects[trial.number] = _Suspect(
            cause=cause, attempt=attempt, values=values, failure=failure, checkpoint_epoch=trial.checkpoint_epoch
        )
        return "restart"

    def _find_failure_cause(
        self, attempt: _Attempt, failure: Failure, *, is_final: bool
    ) -> Literal["pause", "conflict", "possible_conflict"] | None:
        """Unless `is_final`, the retry policy runs the job again anyway."""
        if attempt.has_concurrent_trial and CONFLICT_PATTERN.search(failure.error):
            return "conflict" if is_final or not self._can_coexist else None
        if not is_final or failure.cause not in (None, "transient", "timeout"):
            return None
        if attempt.paused_seconds:
            return "pause"
        is_at_start = attempt.first_report_time is None and not attempt.training_seconds
        return "possible_conflict" if attempt.has_concurrent_trial and is_at_start and not self._can_coexist else None

    def _is_length_suspect(self, attempt: _Attempt, last_epoch: Epoch) -> bool:
        """Return whether a trial that ended with `last_epoch` may have lost some epochs to its pauses."""
        study = self._study
        length = round(get_progress(last_epoch, study.axis))
        if length == study.epochs or attempt.paused_seconds * length < attempt.training_seconds:
            return False
        complete = [trial for trial in study.trials if trial.state == "complete"]
        if length > study.epochs:
            is_expected = not complete or any(round(study.get_progress(trial)) == length for trial in complete)
        else:
            is_expected = any(
                round(study.get_progress(trial)) == length and not trial.has_resumed for trial in complete
            )
        max_seconds = MAX_VERIFICATION_FRACTION * sum(trial.seconds for trial in study.trials)
        is_verifying = any(not suspect.failure for suspect in self._suspects.values())
        is_affordable = not is_verifying and self._verification_seconds <= max_seconds
        return not is_expected and (is_affordable or not self.can_pause)

    def _compare_results(
        self, trial: TrialRecord, suspect: _Suspect, values: list[float | None], failure: Failure | None
    ) -> None:
        """Switch modes if the second run shows that `suspect.cause` produced the first result.

        Training may be nondeterministic and a failure sporadic, so a different result is not sufficient.
        """
        first, second, length = suspect.attempt, self._attempts[trial.number], len(suspect.values)
        is_just_after_pause = first.pause_epoch is not None and length <= first.pause_epoch + 1
        if not suspect.failure:
            has_regained_pause = second.training_seconds >= first.training_seconds + first.paused_seconds / 2
            is_explained = is_just_after_pause or has_regained_pause or values[:length] == suspect.values
            if len(values) > length and is_explained:
                self._switch_mode("stopping", trial, "ended early after a pause, and trained longer without one")
                self._restart_short_trials(len(values))
            else:
                self._verification_seconds += second.training_seconds
            return
        signature = suspect.failure.signature
        similar = [n for n, each in self._suspects.items() if each.failure and each.failure.signature == signature]
        if failure and failure.signature == signature:
            self._genuine_signatures.add(signature)
            self._suspects = {number: each for number, each in self._suspects.items() if number not in similar}
        elif len(values) > length or not failure:
            self._unreproduced_counts[suspect.cause, signature] += 1
            is_repeated = similar or self._unreproduced_counts[suspect.cause, signature] > 1
            if suspect.cause == "pause" and (is_just_after_pause or is_repeated):
                self._switch_mode("stopping", trial, "failed after a pause, but not without one")
            elif suspect.cause == "conflict" or is_repeated:
                self._switch_mode(
                    "serial", trial, "failed beside another trial but not alone, as with a fixed port or a lock"
                )

    def _restart_short_trials(self, unpaused_length: int) -> None:
        """Run again the complete trials that were paused and not verified, unless they reached the last epoch."""
        for trial in self._study.trials:
            attempt = self._attempts.get(trial.number)  # None if it ran before a resume
            was_paused = attempt.paused_seconds if attempt else trial.has_resumed
            is_full_length = len(trial.history) == self._study.epochs >= unpaused_length
            if trial.state == "complete" and was_paused and not is_full_length:
                self._recorder.record_progress(trial.number, EpochReport(), "restart")

    def _switch_mode(self, mode: SchedulingMode, trial: TrialRecord, evidence: str) -> None:
        if self._study.mode in (mode, "serial"):
            return
        reason = f"Trial {trial.number} {evidence}."
        self._recorder.record_event(ModeChanged(mode=mode, reason=reason))
        console.log_info(f"{reason} {MODE_DESCRIPTIONS[mode]}")
        for process in list(self._pool.processes.values()):
            is_concurrent = mode == "serial" and process.state == "running"
            if process.trial != trial.number and (process.state == "paused" or is_concurrent):
                self._pool.evict_process(process)
