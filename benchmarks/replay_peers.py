"""Replays other tools' schedulers on recorded curves. replay.py runs this file with the Python that has the tool.

Each run prints a line of JSON: the table's name, and the total cost and the regret at each change of the peer's
selection. A peer selects the lowest loss so far, even if that trial diverged later. On a table with noisy losses, it
selects by the mean of the latest fifth among the trials that trained furthest, and --window smooths its reports.
"""

import argparse
import heapq
import json
import logging
import math
import random
import statistics
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from curves import CurveLookup, Table

Params = dict[str, float]


class RandomSearch:
    """Trains every configuration in full. It is the base class of the other peers."""

    def __init__(self, table: Table, seed: int) -> None:
        self.table = table
        self.rng = random.Random(seed)

    def suggest_trial(self, next_number: int) -> tuple[int, Params]:
        """Return the number and parameters of the trial to run next: `next_number`, or a paused trial."""
        return next_number, {name: self.rng.random() for name in self.table.parameter_names}

    def should_continue(self, trial: int, step: int, loss: float) -> bool:
        return step < self.table.step_count

    def record_divergence(self, trial: int) -> None:
        pass


class OptunaDefaults(RandomSearch):
    """TPE and the median pruner."""

    def __init__(self, table: Table, seed: int) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.table = table
        self.pruned_state = optuna.trial.TrialState.PRUNED
        self.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        self.trials: list[optuna.Trial] = []

    def suggest_trial(self, next_number: int) -> tuple[int, Params]:
        self.trials.append(trial := self.study.ask())
        return next_number, {name: trial.suggest_float(name, 0, 1) for name in self.table.parameter_names}

    def should_continue(self, trial: int, step: int, loss: float) -> bool:
        self.trials[trial].report(loss, step)
        if step == self.table.step_count:
            self.study.tell(trial, loss)
        elif self.trials[trial].should_prune():
            self.study.tell(trial, state=self.pruned_state)
        else:
            return True
        return False

    def record_divergence(self, trial: int) -> None:
        self.study.tell(trial, state=self.pruned_state)  # as the pruner does with NaN


class RayAsha(RandomSearch):
    """Ray Tune's default searcher, which is random, with the defaults of its ASHAScheduler."""

    def __init__(self, table: Table, seed: int) -> None:
        from ray.tune.schedulers import ASHAScheduler

        super().__init__(table, seed)
        self.scheduler: Any = ASHAScheduler(metric="loss", mode="min", max_t=table.step_count)

    def suggest_trial(self, next_number: int) -> tuple[int, Params]:
        self.scheduler.on_trial_add(None, SimpleNamespace(trial_id=next_number))
        return super().suggest_trial(next_number)

    def should_continue(self, trial: int, step: int, loss: float) -> bool:
        result = {"training_iteration": step, "loss": loss}
        return bool(self.scheduler.on_trial_result(None, SimpleNamespace(trial_id=trial), result) != "STOP")


class SyneTune(RandomSearch):
    """Syne Tune's ASHA and PASHA baselines: a HyperbandScheduler of `scheduler_type` with random search."""

    def __init__(self, table: Table, seed: int, scheduler_type: str) -> None:
        from syne_tune.backend.trial_status import Trial
        from syne_tune.config_space import uniform
        from syne_tune.optimizer.schedulers import HyperbandScheduler

        self.table = table
        self.trial_class = Trial
        self.trials: list[Any] = []
        self.scheduler = HyperbandScheduler(
            {name: uniform(0, 1) for name in table.parameter_names},
            searcher="random",
            search_options={"debug_log": False},
            type=scheduler_type,
            metric="loss",
            mode="min",
            resource_attr="step",
            max_t=table.step_count,
            random_seed=seed,
        )

    def suggest_trial(self, next_number: int) -> tuple[int, Params]:
        suggestion = self.scheduler.suggest(next_number)
        if not suggestion.spawn_new_trial_id:
            return suggestion.checkpoint_trial_id, self.trials[suggestion.checkpoint_trial_id].config
        self.trials.append(self.trial_class(next_number, suggestion.config, datetime.now()))
        self.scheduler.on_trial_add(self.trials[-1])
        return next_number, suggestion.config

    def should_continue(self, trial: int, step: int, loss: float) -> bool:
        decision = self.scheduler.on_trial_result(self.trials[trial], {"step": step, "loss": loss})
        if decision != "CONTINUE":
            self.scheduler.on_trial_remove(self.trials[trial])
        return decision == "CONTINUE" and step < self.table.step_count

    def record_divergence(self, trial: int) -> None:
        self.scheduler.on_trial_error(self.trials[trial])


PEERS: dict[str, Callable[[Table, int], RandomSearch]] = {
    "syne-asha": partial(SyneTune, scheduler_type="stopping"),
    "syne-asha-promotion": partial(SyneTune, scheduler_type="promotion"),
    "syne-pasha": partial(SyneTune, scheduler_type="pasha"),
    "optuna": OptunaDefaults,
    "ray-asha": RayAsha,
    "random": RandomSearch,
}


def replay_peer(
    peer: RandomSearch, table: Table, worker_count: int, budget: float, window: int
) -> list[tuple[float, float]]:
    """Return the total cost and the regret at each change of the selected trial."""
    lookup = CurveLookup(table)
    total_cost = 0.0
    improvements = [(0.0, 1.0)]
    selected_key = (math.inf, math.inf)
    step_counts: dict[int, int] = {}
    running: list[tuple[float, int, Params]] = []  # a heap, ordered by the end time of each trial's current step

    def start_step(now: float, trial: int, params: Params) -> None:
        _, cost = lookup.evaluate_step(params, step_counts.setdefault(trial, 0) + 1)
        heapq.heappush(running, (now + cost, trial, params))

    for _ in range(worker_count):
        start_step(0, *peer.suggest_trial(len(step_counts)))
    while total_cost < budget:
        now, trial, params = heapq.heappop(running)
        step_counts[trial] += 1
        loss, cost = lookup.evaluate_step(params, step_counts[trial])
        total_cost += cost
        row, step = lookup.get_row(params), step_counts[trial]
        losses = table.losses[row, :step]
        key = (0, loss) if table.truths is None else (-step, statistics.fmean(losses[-math.ceil(step / 5) :]))
        if math.isnan(loss):
            peer.record_divergence(trial)
        elif key < selected_key:
            selected_key = key
            improvements.append((total_cost, table.compute_regret(loss, row)))
        if not math.isnan(loss) and peer.should_continue(trial, step, statistics.fmean(losses[-window:])):
            start_step(now, trial, params)
        else:
            start_step(now, *peer.suggest_trial(len(step_counts)))
    return improvements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--budget", type=float, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    parser.add_argument("--window", type=int, default=1, help="report the mean of this many losses")
    arguments = parser.parse_args()
    logging.disable()  # Syne Tune lists every optional package that it lacks
    table = Table(arguments.file)
    for seed in arguments.seeds:
        peer = PEERS[arguments.peer](table, seed)
        improvements = replay_peer(peer, table, arguments.workers, arguments.budget, arguments.window)
        print(json.dumps({"table": table.name, "improvements": improvements}))


if __name__ == "__main__":
    main()
