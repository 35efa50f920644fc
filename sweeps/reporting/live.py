"""The progress of a running sweep: a live panel on a terminal, and periodic status lines elsewhere."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from sweeps import console
from sweeps.reporting.formatting import format_duration, format_params, format_score, pluralize_count
from sweeps.reporting.terminal import build_table
from sweeps.search.rungs import Bracket
from sweeps.storage.codec import decode_space
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.tasks.task import UNKNOWN_LENGTH

REDRAW_INTERVAL_SECONDS = 0.5
MIN_LOG_INTERVAL_SECONDS = 5  # doubles after each status line
MAX_LOG_INTERVAL_SECONDS = 600
TOP_TRIAL_COUNT = 5
MAX_WORKER_ROWS = 12


def _estimate_training_seconds(sweep: SweepDirectory, bracket: Bracket) -> float:
    """Estimate the time to finish the trial budget, from the jobs that successive halving is expected to run."""
    config, study = sweep.config, sweep.study
    recent_trials = [trial for trial in study.trials[-50:] if trial.history]
    if not (sweep.run_config.trials and recent_trials and config.has_known_length):
        return math.inf
    longest_trials = sorted(recent_trials, key=lambda trial: -len(trial.history))[:TOP_TRIAL_COUNT]

    def estimate_job_seconds(start_epoch: int, stop_epoch: int) -> float:
        trials = longest_trials if start_epoch else recent_trials
        return statistics.fmean(study.estimate_seconds(trial, start_epoch, stop_epoch) for trial in trials)

    active_seconds = []
    for trial in study.active.values():
        stop_epoch = min(trial.stop_epoch, config.epochs)
        seconds = study.estimate_seconds(trial, trial.current_epoch, stop_epoch)
        active_seconds.append(seconds or estimate_job_seconds(0, stop_epoch))
    total_seconds = sum(active_seconds)
    job_count = sweep.run_config.trials - len(
        study.config_trials
    )  # the jobs that have yet to start toward the next rung
    start_epoch = 0
    bracket.refresh()
    for rung in bracket.rungs:
        total_seconds += job_count * estimate_job_seconds(start_epoch, rung.epoch)
        active_count = sum(trial.stop_epoch == rung.epoch for trial in study.active.values())
        promotion_quota = max(1, int((len(rung.entries) + job_count + active_count) / config.eta))
        job_count = max(0, promotion_quota - len(rung.promoted))
        start_epoch = rung.epoch
    final_job_seconds = estimate_job_seconds(start_epoch, config.epochs) if job_count else 0
    total_seconds += job_count * final_job_seconds
    return max(total_seconds / max(1, len(sweep.workers)), final_job_seconds, *active_seconds)


def _format_status(sweep: SweepDirectory, clock: float, remaining_seconds: float | None) -> str:
    trial_count, trial_budget = len(sweep.study.config_trials), sweep.run_config.trials
    trials = f"{trial_count}/{trial_budget} trials" if trial_budget else pluralize_count(trial_count, "trial")
    remaining = f", about {format_duration(remaining_seconds)} left" if remaining_seconds is not None else ""
    epochs = pluralize_count(sweep.study.epochs_run, sweep.config.unit)
    return f"{format_duration(clock)}{remaining}; {trials}, {epochs}"


class _ProgressView:
    def __init__(self, sweep: SweepDirectory) -> None:
        self._sweep = sweep
        is_declared = sweep.config.fixed_names is None  # an Optuna objective's space grows, so all are shown
        self._searched_names = decode_space(sweep.config.space).get_searched_names() if is_declared else None
        self._get_bracket = functools.lru_cache(1)(lambda *rungs: Bracket(sweep.study, list(rungs)))
        self._next_update_time = 0.0
        self._log_interval_seconds = MIN_LOG_INTERVAL_SECONDS
        self._logged_epoch_count = sweep.study.epochs_run
        self._logged_notice: str | None = None

    def _estimate_remaining_seconds(self, clock: float) -> float | None:
        seconds = _estimate_training_seconds(self._sweep, self._get_bracket(*self._sweep.config.rungs))
        if (deadline := self._sweep.run_config.deadline) is not None:
            seconds = min(seconds, deadline - clock)
        return max(0, seconds) if math.isfinite(seconds) else None

    def log_status(self, clock: float) -> None:
        sweep, study = self._sweep, self._sweep.study
        is_due = clock >= self._next_update_time and study.epochs_run != self._logged_epoch_count
        if sweep.notice and sweep.notice != self._logged_notice:
            console.log_info(sweep.notice)
        elif is_due and (ranking := study.rank_trials()):
            best_value = format_score(ranking[0].value)
            status = _format_status(sweep, clock, self._estimate_remaining_seconds(clock))
            console.log_info(f"{status}; best {sweep.config.metric} {best_value} (trial {ranking[0].number})")
            self._next_update_time = clock + self._log_interval_seconds
            self._log_interval_seconds = min(2 * self._log_interval_seconds, MAX_LOG_INTERVAL_SECONDS)
        else:
            return
        self._logged_epoch_count, self._logged_notice = study.epochs_run, sweep.notice

    def draw_panel(self, live: Live, clock: float) -> None:
        if clock < self._next_update_time:
            return
        self._next_update_time = clock + REDRAW_INTERVAL_SECONDS
        remaining_seconds = self._estimate_remaining_seconds(clock)
        total_seconds = None if remaining_seconds is None else clock + remaining_seconds
        status = Text(_format_status(self._sweep, clock, remaining_seconds), "bold")
        bar = ProgressBar(total=total_seconds, completed=clock, width=min(60, console.stderr.width))
        with contextlib.suppress(OSError):
            live.update(Group(status, bar, Text(), *self._render_workers(), *self._render_top_trials()), refresh=True)

    def _render_workers(self) -> Iterator[RenderableType]:
        sweep = self._sweep
        trial_by_worker = {trial.worker: trial for trial in sweep.study.active.values() if trial.state == "running"}
        if sweep.notice or not sweep.workers:
            yield Text(sweep.notice or "Starting workers...")
        for worker in sweep.workers[:MAX_WORKER_ROWS]:
            activity = "idle"
            if trial := trial_by_worker.get(worker):
                activity = f"trial {trial.number}, {sweep.config.unit} {trial.current_epoch + 1}"
                if trial.current_epoch < trial.stop_epoch < UNKNOWN_LENGTH:
                    activity += f" of {trial.stop_epoch}"
                activity += f"  {format_params(trial.params, self._searched_names)}"
            yield Text(console.escape_control_characters(f"{worker}  {activity}"), no_wrap=True, overflow="ellipsis")
        if omitted_workers := sweep.workers[MAX_WORKER_ROWS:]:
            busy_count = sum(worker in trial_by_worker for worker in omitted_workers)
            yield Text(f"and {len(omitted_workers)} more workers, {busy_count} busy")

    def _render_top_trials(self) -> Iterator[RenderableType]:
        config = self._sweep.config
        params_width = max(10, console.stderr.width - len(config.metric) - 20)
        rows = []
        for trial in self._sweep.study.rank_trials()[:TOP_TRIAL_COUNT]:
            params = format_params(trial.params, self._searched_names)[:params_width]
            rows.append([trial.number, format_score(trial.value), len(trial.history), params])
        if rows:
            yield Text()
            yield build_table(["trial", config.metric, f"{config.unit}s", "parameters"], rows, wrap=False)


@contextlib.contextmanager
def open_live_view(sweep: SweepDirectory) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the sweep's clock and updates the display. It limits its own rate."""
    view = _ProgressView(sweep)
    if not console.stderr.is_terminal or console.stderr.is_dumb_terminal:
        yield view.log_status
        return
    live = Live(
        console=console.stderr, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    try:
        live.start()
        yield functools.partial(view.draw_panel, live)
    finally:
        with contextlib.suppress(OSError):  # the terminal may have been closed
            live.stop()


def follow_sweep(sweep: SweepDirectory) -> None:
    """Show the progress of a sweep that another process drives, until it ends."""
    with open_live_view(sweep) as update_view:
        while sweep.state == "running":
            update_view(sweep.clock + max(0.0, time.time() - sweep.reader.path.stat().st_mtime))
            time.sleep(0.2)
