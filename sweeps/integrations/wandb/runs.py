"""Writes one trial as one W&B run, for live logging, offline logging and `sweep sync` alike."""

import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import wandb

from sweeps.integrations.wandb.logged_rows import count_file_bytes, get_file_size
from sweeps.integrations.wandb.program_upload import ProgramUpload
from sweeps.integrations.wandb.upload_log import UploadLog
from sweeps.reporting.summary import TrialSummary, summarize_trial
from sweeps.space.space import expand_dotted_names
from sweeps.storage.state import TrialRecord
from sweeps.storage.sweep_directory import LOGGED_FILES, SweepDirectory

REQUEST_TIMEOUT_SECONDS = 15
MIN_UPLOAD_BYTES_PER_SECOND = 100_000
SUPERSEDED = "superseded"
ARTIFACT_FILE_NAMES = ("model.safetensors", "model.json", "model.pt2", "command.sh")


@dataclass(frozen=True, kw_only=True)
class Destination:
    mode: Literal["online", "offline"]
    project: str
    entity: str | None
    scratch_directory: Path


@dataclass(frozen=True)
class TrialSnapshot:
    """A trial's state at one time, which an upload thread can read while the journal advances."""

    trial: TrialSummary
    is_best: bool
    test_scores: dict[str, float] | None
    revision: int
    extra_scores: dict[str, float | None]  # further keys of the run's summary
    logged_bytes: int  # of a program's rows, which can grow without a change in the journal

    @classmethod
    def from_record(cls, sweep: SweepDirectory, trial: TrialRecord) -> Self:
        # A paused trial is published as pruned, so that its run need not be reopened when the sweep finishes.
        summary = summarize_trial(trial, sweep.study, "finished" if trial.state == "paused" else "running")
        finalist = next((finalist for finalist in sweep.study.finalists if finalist["trial"] == trial.number), None)
        extra_scores = {"confirmed_mean": finalist["mean"], "confirmed_sd": finalist["sd"]} if finalist else {}
        if other_goals := sweep.config.other_goals:
            extra_scores |= {f"best_{name}": summary.metrics.get(name) for name in other_goals}
            extra_scores["pareto"] = trial.state == "complete" and trial.number in sweep.study.find_pareto_front()
        if sweep.config.repeat_count > 1:
            extra_scores |= {"repeat": trial.repeat, "first_trial": trial.first_trial}
            extra_scores |= {"repeat_count": len(summary.repeat_values) or None, "repeat_sd": summary.sd}
        logged_bytes = get_file_size(sweep.get_logged_rows_path(trial.number))
        test_scores = sweep.get_test_scores(trial)
        return cls(summary, sweep.is_exported(trial), test_scores, trial.revision, extra_scores, logged_bytes)

    @property
    def key(self) -> str:
        """The run's key in the upload log. W&B cannot overwrite a step, so each revision is a separate run."""
        return f"{self.trial.number}-{self.revision}" if self.revision else str(self.trial.number)

    @property
    def version(self) -> str:
        """The run's value in the upload log. It changes whenever the run needs another upload."""
        values = (self.trial.state, len(self.trial.history), self.trial.best_value, self.is_best)
        return " ".join(map(str, (*values, *self.extra_scores.values(), *filter(None, [self.logged_bytes]))))


def _list_artifact_files() -> list[Path]:
    """A model.pt2 of format 1 is excluded, since it contains absolute paths of the machine that wrote it."""
    metadata_path = Path("best/model.json")
    is_format_v1 = metadata_path.is_file() and json.loads(metadata_path.read_bytes())["format"] == 1
    paths = (Path("best", name) for name in ARTIFACT_FILE_NAMES if not (is_format_v1 and name == "model.pt2"))
    return [path for path in paths if path.is_file()]


def make_run_id(sweep: SweepDirectory, snapshot: TrialSnapshot, deletion_count: int = 0) -> str:
    """Return a deterministic run id. It includes `deletion_count`, since the server never reuses a deleted id."""
    run_id = f"{sweep.config.id}-{snapshot.key}"
    return f"{run_id}-r{deletion_count}" if deletion_count else run_id


def make_further_id_prefix(sweep: SweepDirectory, snapshot: TrialSnapshot) -> str:
    """Return the id of a program's further run, without its index."""
    return f"{make_run_id(sweep, snapshot)}-run"


def make_group_name(sweep: SweepDirectory) -> str:
    """Return the runs' group, without the characters that a view's filter parses as syntax."""
    return re.sub(r"""[=<>'"\\]""", "_", f"{sweep.config.name[:100]}-{sweep.config.id}")


def is_deleted_run_error(error: Exception) -> bool:
    """An error about a deleted sweep does not count, nor does a word inside a name or a path."""
    words = re.findall(r"http \d+|[\w/-]+", str(error).lower())
    return not {"http 409", "http 410", "deleted"}.isdisjoint(words) and "sweep" not in words


def _start_run(options: dict[str, Any]) -> wandb.Run:
    try:
        return wandb.init(**options)
    except wandb.Error:
        wandb.setup().assert_service().inform_finish(options["id"])  # releases the id, or the client rejects a retry
        raise


class TrialRun:
    """An open W&B run. `on_stop` is called when the Stop button on its page is pressed."""

    def __init__(
        self,
        sweep: SweepDirectory,
        snapshot: TrialSnapshot,
        destination: Destination,
        *,
        deletion_count: int,
        sweep_id: str | None,
        on_stop: Callable[[], None],
        upload_log: UploadLog,
    ) -> None:
        self._config = sweep.config
        trial = snapshot.trial
        self._rows_path = sweep.get_logged_rows_path(trial.number)
        model_names = [trial.params["model"]] if isinstance(trial.params.get("model"), str) else []
        title = f"trial-{trial.number}" if trial.repeats is None else f"trial-{trial.repeats}-again-{trial.number}"
        settings = wandb.Settings(
            sweep_id=sweep_id,
            stop_fn=on_stop,
            init_timeout=REQUEST_TIMEOUT_SECONDS,
            finish_timeout=self._compute_upload_timeout(),
            finish_timeout_raises=True,
            silent=True,
            console="off",
            symlink=False,
            save_code=False,
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            host="labsweep",
        )
        self._init_options: dict[str, Any] = {
            "mode": destination.mode,
            "dir": destination.scratch_directory,
            "entity": destination.entity,
            "project": destination.project,
            "id": make_run_id(sweep, snapshot, deletion_count),
            "name": "-".join([self._config.task, *model_names, title]),
            "group": make_group_name(sweep),
            "job_type": "trial" if trial.repeats is None else "confirm" if self._config.is_confirmation else "retrain",
            "config": expand_dotted_names(trial.params),  # the saved view treats a dot as nesting
            "resume": "allow" if destination.mode == "online" else None,
            "reinit": "create_new",
            "settings": settings,
        }
        self._run = _start_run(self._init_options)
        self._further_id_prefix = make_further_id_prefix(sweep, snapshot)
        self._program = ProgramUpload(
            self._run, self._rows_path, LOGGED_FILES, destination.scratch_directory, upload_log
        )
        # The server's step is authoritative, since another machine may have uploaded part of the history.
        self._next_step = self._run.step if self._run.resumed else 0

    def _compute_upload_timeout(self) -> int:
        return REQUEST_TIMEOUT_SECONDS + count_file_bytes(self._rows_path, LOGGED_FILES) // MIN_UPLOAD_BYTES_PER_SECOND

    def has_outgrown_timeout(self) -> bool:
        """Whether files logged since the run was opened need more than its timeout, which cannot be changed."""
        return bool(self._compute_upload_timeout() > self._init_options["settings"].finish_timeout)

    def log_snapshot(self, snapshot: TrialSnapshot, *, is_final: bool) -> None:
        """Log the history that the run lacks, and update its summary. `is_final` means that `finish_run` follows."""
        trial = snapshot.trial
        if self._config.fixed_names is not None:  # an Optuna objective may ask for a value at any time
            self._run.config.update(expand_dotted_names(trial.params), allow_val_change=True)
        if self._rows_path.exists():
            self._program.replay_new_rows(is_final=is_final)
        else:
            for row in trial.history:
                if row["epoch"] >= self._next_step:
                    self._run.log(row, step=row["epoch"], commit=True)
                    self._next_step = row["epoch"] + 1
        summary: dict[str, Any] = {
            **trial.user_attrs,
            **trial.results,
            "trial": trial.number,
            "state": trial.state,
            f"best_{self._config.metric}": trial.best_value,
            "best_value": trial.best_value,
            "best_epoch": trial.best_epoch,
            "train_seconds": trial.seconds,
            "error": trial.error,
            "repeats_trial": trial.repeats,
            "unmet": ", ".join(trial.unmet) or None,
            **snapshot.extra_scores,
            **{f"test_{name}": value for name, value in (snapshot.test_scores or {}).items()},
        }
        self._run.summary.update({name: value for name, value in summary.items() if value is not None})

    def _start_further_run(self, index: int, **attributes: str | None) -> wandb.Run | None:
        changes = {"sweep_id": None, "stop_fn": lambda: None, "finish_timeout": self._compute_upload_timeout()}
        settings = self._init_options["settings"].model_copy(update=changes)
        overrides = {"id": f"{self._further_id_prefix}{index}", "config": None, "settings": settings, **attributes}
        try:
            return _start_run(self._init_options | overrides)
        except wandb.Error as error:
            if is_deleted_run_error(error):
                return None
            raise

    def _delete_summary_keys(self, *prefixes: str, retained_keys: Container[str] = ()) -> None:
        for key in list(self._run.summary.keys()):
            if key.startswith(prefixes) and key not in retained_keys:
                del self._run.summary[key]

    def finish_superseded(self) -> None:
        """Finish the runs of an obsolete revision, without the scores by which a view would rank them."""
        self._run.tags = sorted(set(self._run.tags or ()) - {"best", "baseline"} | {SUPERSEDED})
        self._delete_summary_keys("best_", "test_")
        self._run.summary["state"] = SUPERSEDED
        self._run.finish()
        for index in self._program.list_uploaded_further_runs():
            if run := self._start_further_run(index, name=None, group=None, job_type=None):
                run.tags = sorted({*(run.tags or ()), SUPERSEDED})
                run.finish()

    def finish_run(self, snapshot: TrialSnapshot) -> list[Path]:
        """Set the tags, upload the best trial's artifact and finish the run, and then a program's further runs.

        Returns:
            The local directory of each run.
        """
        old_tags = set(self._run.tags or ())
        tags = old_tags | {"baseline"} if snapshot.trial.baseline else old_tags
        if snapshot.is_best:
            tags = tags - {"overtaken"} | {"best"}
        elif "best" in old_tags:  # the tag is replaced, since the client cannot send an empty list
            tags = tags - {"best"} | {"overtaken"}
            self._delete_summary_keys("test_", retained_keys=snapshot.trial.results)
        if tags != old_tags:
            self._run.tags = sorted(tags)
        if snapshot.is_best:
            self._upload_artifact()
        run_directory = Path(self._run.dir).parent
        exit_code = int(snapshot.trial.state == "failed")
        timeout_seconds = self._compute_upload_timeout()
        self._program.finish_run(exit_code, timeout_seconds)
        return [run_directory, *self._program.upload_further_runs(self._start_further_run, timeout_seconds)]

    def _upload_artifact(self) -> None:
        task_name = re.sub(r"[^A-Za-z0-9_.-]+", "-", self._config.task)[:80]
        artifact = wandb.Artifact(f"{task_name}-{self._config.id}", type="model")
        # Relative paths and no staged copies, so that the sweep directory can be moved.
        for path in _list_artifact_files():
            artifact.add_file(str(path), policy="immutable", skip_cache=True)
        self._run.log_artifact(artifact, aliases=["best"])
        if not self._run.offline:  # only wait() raises if the upload fails
            artifact.wait(4 * REQUEST_TIMEOUT_SECONDS + artifact.size // MIN_UPLOAD_BYTES_PER_SECOND)
