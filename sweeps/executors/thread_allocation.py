"""Gives the cores of idle workers to long jobs, in a CPU sweep on one machine."""

from sweeps.executors.worker_pool import WorkerPool
from sweeps.storage.state import Study

MIN_REMAINING_SECONDS = 10  # a shorter job keeps its thread count


def rebalance_threads(study: Study, pool: WorkerPool, *, has_idle_worker: bool) -> None:
    """Divide all cores among the active jobs if no other job can start before they end; else restore the default."""
    resources = pool.resources
    if resources.gpus or resources.rank_count > 1 or not study.active:
        return
    thread_count = resources.thread_count
    are_last_jobs = len(study.active) == 1 or all(trial.stop_epoch >= study.epochs for trial in study.active.values())
    if has_idle_worker and are_last_jobs:
        thread_count *= max(1, resources.worker_count // len(study.active))
    for process in pool.processes.values():
        if process.job and process.thread_count != thread_count:
            trial = study.trials[process.job.trial]
            if study.estimate_seconds(trial, trial.current_epoch, trial.stop_epoch) >= MIN_REMAINING_SECONDS:
                pool.set_thread_count(process, thread_count)
