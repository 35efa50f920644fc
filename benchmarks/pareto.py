"""Compares the hypervolume of a sweep with two objectives with that of Optuna's samplers, which cannot prune them.

    python benchmarks/pareto.py DIRECTORY --tables 'lcbench-*' --trials 40 --seeds 2

The objectives are a table's best loss and the logarithm of its `cost` of a step; curves.py describes the tables. In a
table without `cost`, the parameter that most improves the loss stands for a model's size. Each objective is scaled so
that the table's best is 0 and its median is 1, and the reference point is (1, 1). Only complete trials count.
"""

import argparse
import math
import statistics
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import optuna
from curves import CurveLookup, Table
from joblib import Parallel, delayed

from sweeps import Float
from sweeps.executors.simulated import SimulatedExecutor
from sweeps.executors.tuner import Tuner
from sweeps.search.rungs import compute_rung_epochs
from sweeps.search.sampler import Sampler
from sweeps.search.scheduler import Scheduler
from sweeps.space.objective import Objective
from sweeps.space.space import Params, Space
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import Study

PEERS = {
    "TPE": optuna.samplers.TPESampler,
    "NSGA-II": optuna.samplers.NSGAIISampler,
    "NSGA-II, population 10": lambda seed: optuna.samplers.NSGAIISampler(population_size=10, seed=seed),
}
MULTIPLES = np.arange(0.25, 4.01, 0.05)  # of labsweep's cost, at which the peers are measured


def get_points(table: Table) -> np.ndarray:
    losses, sizes = np.nan_to_num(table.losses, nan=np.nanmax(table.losses)).min(1), np.log(table.costs)
    if not sizes.any():
        correlations = np.corrcoef(losses.argsort().argsort(), table.configs.T)[0, 1:]
        column = np.abs(correlations).argmax()
        sizes = -np.sign(correlations[column]) * table.configs[:, column]
    points = np.stack([losses, sizes], 1)
    return (points - points.min(0)) / (np.median(points, 0) - points.min(0))


def compute_hypervolume(points: Iterable[Iterable[float]]) -> float:
    volume, top = 0.0, 1.0
    for x, y in sorted(map(tuple, points)):
        if x < 1 and y < top:
            volume, top = volume + (1 - x) * (top - y), y
    return volume


def run_labsweep(table: Table, trial_count: int, seed: int) -> tuple[float, list[int]]:
    """Return the cost, and the rows of the Pareto front."""
    lookup, sizes = CurveLookup(table), get_points(table)[:, 1]

    def evaluate_step(params: Params, step: int) -> tuple[dict[str, float], float]:
        loss, cost = lookup.evaluate_step(params, step)
        return {"loss": loss, "size": float(sizes[lookup.get_row(params)])}, cost

    study = Study(Objective("loss", "minimize", summary="best", other_goals=(("size", "minimize"),)), table.step_count)
    executor = SimulatedExecutor(evaluate_step)
    space = Space({name: Float(0, 1) for name in table.parameter_names})
    sampler = Sampler(space, method="bayes", grid=[], seed=seed, eta=3)
    scheduler = Scheduler(study, sampler, rungs=compute_rung_epochs(1, 3, table.step_count), trials=trial_count)
    Tuner(Recorder(study, lambda: executor.now), scheduler, executor).run_trials()
    return executor.now, [lookup.get_row(study.trials[number].params) for number in study.find_pareto_front()]


def compare_searches(path: Path, trial_count: int, seed: int) -> dict[str, np.ndarray]:
    """Return each search's hypervolume at each of MULTIPLES, as a fraction of the whole table's."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    points = get_points(table := Table(path))
    cost, front = run_labsweep(table, trial_count, seed)
    volumes = {"labsweep": np.array(compute_hypervolume(points[front]))}
    for name, create_sampler in PEERS.items():
        study = optuna.create_study(directions=["minimize"] * 2, sampler=create_sampler(seed=seed))
        lookup, rows, costs = CurveLookup(table), [], [0.0]
        while costs[-1] < MULTIPLES[-1] * cost:
            trial = study.ask()
            rows.append(lookup.get_row({each: trial.suggest_float(each, 0, 1) for each in table.parameter_names}))
            study.tell(trial, list(points[rows[-1]]))
            costs.append(costs[-1] + table.costs[rows[-1]] * table.step_count)
        counts = np.searchsorted(costs[1:], MULTIPLES * cost, "right")
        volumes[name] = np.array([compute_hypervolume(points[rows[:count]]) for count in counts])
    return {name: volume / compute_hypervolume(points) for name, volume in volumes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tables", default="lcbench-*", help="a pattern for the tables' names")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    if not (paths := sorted(arguments.directory.glob(f"{arguments.tables}.npz"))):
        parser.error(f"{arguments.directory} has no table {arguments.tables}.npz")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    runs = Parallel(n_jobs=-1)(delayed(compare_searches)(path, arguments.trials, s) for path in paths for s in seeds)
    volumes = [float(run["labsweep"]) for run in runs]
    volume, standard_error = statistics.fmean(volumes), statistics.pstdev(volumes) / math.sqrt(len(runs))
    print(f"labsweep: hypervolume {volume:.3f} ± {standard_error:.3f} in {len(runs)} runs")
    for name in PEERS:
        means = np.mean([run[name] for run in runs], 0)
        multiple = f"{MULTIPLES[means >= volume][0]:.2f}" if means[-1] >= volume else f"over {MULTIPLES[-1]:.0f}"
        print(f"{name}: {np.interp(1, MULTIPLES, means):.3f} at the same cost; needs {multiple} times the cost")


if __name__ == "__main__":
    main()
