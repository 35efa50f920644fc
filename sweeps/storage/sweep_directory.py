"""Read access to a sweep directory: the paths of its files, and the state that its journal records."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Literal

from sweeps.config.options import expand_path
from sweeps.errors import InputError, SweepError, suggest_name
from sweeps.redaction import RedactingWriter
from sweeps.space.objective import Requirement
from sweeps.storage import codec, events
from sweeps.storage.checkpoints import Checkpoints
from sweeps.storage.config import FORMAT_VERSION, RunConfig, SweepConfig
from sweeps.storage.journal import JournalReader, has_writer
from sweeps.storage.state import Study, TrialRecord
from sweeps.system.files import get_file_version

JOURNAL_NAME = "journal.jsonl"
INITIAL_WEIGHTS_NAME = "init.safetensors"
LOGGED_FILES = Path("logs/files")  # the files that programs log to W&B, named by digest
SweepState = Literal["finished", "running", "interrupted", "failed"]


def contains_sweep(directory: Path) -> bool:
    """Return whether `directory` has a journal with at least one complete record."""
    path = directory / JOURNAL_NAME
    return path.is_file() and next(JournalReader(path).read_new_records(), None) is not None


def find_sweep_directories(root: Path, depth: int = 3) -> list[Path]:
    """Return the sweep directories at most `depth` levels below `root`, oldest first."""
    try:
        if (root / JOURNAL_NAME).is_file():
            return [root]
        names = next(os.walk(root))[1] if depth else []  # which needs no stat call for each file of a data set
    except (OSError, StopIteration):  # `root` is unreadable, or was deleted during the search
        return []
    children = (root / name for name in names if not name.startswith("."))
    found = [directory for path in children for directory in find_sweep_directories(path, depth - 1)]
    return sorted(found, key=lambda directory: (get_file_version(str(directory / JOURNAL_NAME)) or (0, 0))[1])


def format_path(path: Path) -> str:
    """Return `path` relative to the current directory if it is inside it and would not read as an option."""
    is_relative = path.is_relative_to(Path.cwd()) and not str(path.relative_to(Path.cwd())).startswith("-")
    return str(path.relative_to(Path.cwd()) if is_relative else path)


def format_command(name: str, directory: Path, *arguments: object) -> str:
    """Return the shell command `sweep NAME DIRECTORY ARGUMENTS...`."""
    words = (format_path(word) if isinstance(word, Path) else str(word) for word in (directory, *arguments))
    return shlex.join(["sweep", name, *words])


class SweepDirectory:
    """An existing sweep. `refresh` reads the events that its driver has appended since the last call."""

    config: SweepConfig
    run_config: RunConfig
    study: Study

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = expand_path(path)
        if not contains_sweep(self.path):
            problem = f"it has no {JOURNAL_NAME}" if self.path.exists() else "there is no such directory"
            raise InputError(f"{format_path(self.path)} is not a sweep: {problem}. `sweep list` shows the sweeps here.")
        self.checkpoints = Checkpoints(self.path)
        self.best_directory = self.path / "best"
        self.confirmation_directory = self.path / "confirm"
        self._selection: list[str] = []
        self.initial_weights_path = self.path / INITIAL_WEIGHTS_NAME
        self.reload()

    def reload(self) -> None:
        self.reader = JournalReader(self.path / JOURNAL_NAME)
        self.clock = 0.0
        self.end_event: events.SweepFinished | events.SweepStopped | None = None  # None again after a resume
        self.export_event: events.BestTrialExported | None = None
        self.pending_confirmation: events.ConfirmationStarted | None = None
        self._value_history: list[tuple[float, int, float]] = []
        self.changed_trials: set[int] = set()  # a reader may clear it, to see only later changes
        self.workers: list[str] = []
        self.notice: str | None = None
        self.share: str | None = None
        self.refresh()

    def refresh(self) -> None:
        for record in self.reader.read_new_records():
            try:
                if (version := codec.get_format_version(record) or 0) > FORMAT_VERSION:
                    raise InputError(
                        f"{format_path(self.path)} has format {version}, and this labsweep reads up to "
                        f"{FORMAT_VERSION}. Upgrade labsweep."
                    )
                self.clock = record["t"]
                self._apply_event(codec.decode_event(record))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise SweepError(
                    f"Failed to apply line {self.reader.line_number} of {self.reader.path} "
                    f"({type(error).__name__}: {error}). The line is valid JSON, so unless it was edited this is a "
                    "fault in labsweep. Leave the directory unchanged, and upgrade labsweep or report the fault."
                ) from error

    def _apply_event(self, event: events.Event) -> None:
        match event:
            case events.SweepCreated():
                self.config, self.run_config = event.config, event.run_config
                config = event.config
                self.study = Study(config.objective, config.epochs, config.seed, config.unit, config.repeat_count)
            case events.SweepResumed():
                self.config, self.run_config = replace(self.config, **event.config_changes), event.run_config
                self.end_event, self.workers, self.notice, self.share = None, [], None, None
                if "space" in event.config_changes:
                    self.study.fill_missing_params(codec.decode_space(self.config.space))
            case events.TrialQueued() if self.run_config.trials is not None:
                self.run_config = replace(self.run_config, trials=self.run_config.trials + 1)
            case events.ConfirmationStarted():
                self.pending_confirmation = event if event.trials else None
            case events.ConfirmationFinished():
                self.pending_confirmation = self.end_event = None  # the new best trial is not exported yet
            case events.SpaceLearned():
                self.config = replace(self.config, space=event.space)
            case events.RungsLearned():
                self.config = replace(self.config, rungs=event.rungs)
            case events.WindowChanged():
                self.config = replace(self.config, window=event.window)
            case events.UnitDetected():
                self.config = replace(
                    self.config, unit=event.unit, detects_unit=False, learns_length=False, report_limit=None
                )
            case events.WorkersChanged():
                self.workers, self.notice, self.share = event.workers, event.notice, event.share
            case events.BestTrialExported():
                self.export_event = event
            case events.SweepFinished() | events.SweepStopped():
                self.end_event, self.workers, self.notice, self.share = event, [], None, None
        objective = self.study.objective
        self.study.apply_event(event, self.clock)
        if self.study.objective is not objective:  # every score may have changed
            self.changed_trials.update(range(len(self.study.trials)))
        if isinstance(event, events.JobStarted | events.TrialDescribed | events.TrialProgressed):
            first_trial = self.study.trials[event.trial].first_trial
            self.changed_trials.update([event.trial] if first_trial is None else [event.trial, first_trial])
        if isinstance(event, events.TrialProgressed):
            if event.outcome == "invalidated":
                self._value_history = [entry for entry in self._value_history if entry[1] != event.trial]
            elif event.epochs and (value := self.study.trials[event.trial].value) is not None:
                self._value_history.append((self.clock, event.trial, value))

    @property
    def best_value_history(self) -> list[tuple[float, int, float]]:
        """The time, the trial and the value of each score that could have been the best trial's."""
        if self.study.scores_best_value and self.config.repeat_count == 1:
            return self._value_history
        end_times, ranking = {number: clock for clock, number, _ in self._value_history}, self.study.rank_trials()
        finalists = [
            trial
            for trial in ranking
            if self.study.has_final_score(trial) and len(trial.further_trials) >= len(ranking[0].further_trials)
        ] or ranking[:1]
        return sorted((end_times[trial.number], trial.number, trial.value or 0.0) for trial in finalists)

    def rank_trials(self) -> list[TrialRecord]:
        """Return the valid trials that meet `selection`, best first. A finished sweep's exported trial leads."""
        ranking = self.study.rank_trials()
        for rule in map(Requirement.from_string, self.selection):
            ranking = [trial for trial in ranking if not rule.compute_violation(trial.all_metrics.get(rule.name))]
        is_settled = self.finish_reason and self.selection == self.run_config.selection
        return sorted(ranking, key=lambda trial: not self.is_exported(trial)) if is_settled else ranking

    @property
    def selection(self) -> list[str]:
        """The requirements by which the best trial is selected after the search."""
        return self._selection or self.run_config.selection

    def select_trials(self, requirements: Sequence[Requirement]) -> None:
        """Replace `selection` in this object, unless `requirements` is empty. Raise InputError if no trial meets it."""
        self._selection = list(map(str, requirements))
        if requirements and not self.rank_trials():
            ranking, details = self.study.rank_trials(), []
            for name in dict.fromkeys(rule.name for rule in requirements if ranking):
                if values := [value for trial in ranking if (value := trial.all_metrics.get(name)) is not None]:
                    details.append(f"{name} ranges from {min(values):g} to {max(values):g}.")
                else:
                    details.append(f"No trial reports '{name}'. {suggest_name(name, ranking[0].all_metrics)}")
            raise InputError(" ".join([f"No trial meets --require {' and '.join(self._selection)}.", *details]))

    def has_deleted_outputs(self, trial: TrialRecord) -> bool:
        """Return whether the trial must train again before it can be exported to best/."""
        has_outputs = trial.has_weights or (self.best_directory / "files").is_dir()
        is_retained = self.checkpoints.get_files_directory(trial.number).parent.is_dir()
        return has_outputs and not is_retained and not self.is_exported(trial)

    @property
    def common_rung(self) -> int:
        """The highest rung before which no trial was pruned."""
        study, rungs = self.study, self.config.rungs
        progress = min((study.get_progress(each) for each in study.trials if each.state == "paused"), default=rungs[-1])
        return max((rung for rung in rungs if rung <= progress), default=rungs[0])

    @property
    def finish_reason(self) -> str | None:
        return self.end_event.reason if isinstance(self.end_event, events.SweepFinished) else None

    @property
    def has_driver(self) -> bool:
        return has_writer(self.reader.path)

    @property
    def state(self) -> SweepState:
        has_driver = self.has_driver
        self.refresh()  # after testing the lock, since the driver may have just finished
        if self.finish_reason and not self.pending_confirmation:
            return "finished"
        if has_driver:
            return "running"
        if isinstance(self.end_event, events.SweepStopped) and not self.pending_confirmation:
            return self.end_event.state
        return "interrupted"

    @property
    def stop_request_path(self) -> Path:
        return (self.path.parent if self.config.is_confirmation else self.path) / "stop-requested"

    def get_trial(self, number: int) -> TrialRecord:
        trial_count = len(self.study.trials)
        if not 0 <= number < trial_count:
            valid_range = f"Its trials are 0 to {trial_count - 1}." if trial_count else "It has none yet."
            raise InputError(f"{format_path(self.path)} has no trial {number}. {valid_range}")
        return self.study.trials[number]

    def is_exported(self, trial: TrialRecord) -> bool:
        """Return whether best/ holds this trial's best epoch."""
        event = self.export_event
        return bool(event and trial.best and (event.trial, event.epoch) == (trial.number, trial.best["epoch"]))

    def get_test_scores(self, trial: TrialRecord) -> dict[str, float] | None:
        return self.export_event.test_scores if self.export_event and self.is_exported(trial) else None

    def open_log(self, name: str) -> RedactingWriter:
        """Open a file in logs/ for appending bytes, from which secrets are redacted."""
        return RedactingWriter(self.open_raw_log(name), is_text=False)

    def open_raw_log(self, name: str) -> BinaryIO:
        """Open a file in logs/ for appending bytes that are already redacted."""
        (self.path / "logs").mkdir(exist_ok=True)
        return (self.path / "logs" / name).open("ab")

    def get_log_path(self, number: int) -> Path:
        return self.path / "logs" / f"trial-{number}.log"

    def get_logged_rows_path(self, number: int) -> Path:
        return self.path / "logs" / f"trial-{number}.wandb.jsonl"
