"""Replays labsweep's search and other tools' schedulers on recorded learning curves.

    python benchmarks/replay.py DIRECTORY --trials 40 --workers 2 --seeds 20 --syne-python ENV/bin/python

For each family of tables it prints labsweep's cost, the regret of the trial that it would export, and the cost that
each peer needs to reach that regret, as a multiple of labsweep's. curves.py describes the tables. Syne Tune needs
NumPy 1, so install it in a separate environment: `pip install 'syne-tune==0.13.*' scikit-learn`.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from curves import CurveLookup, Table
from joblib import Parallel, delayed
from replay_peers import PEERS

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

ETA = 3
PEER_WINDOWS = (1, 5)  # on noisy tables, a peer gets the better result of these
Run = dict[str, Any]


def simulate_sweep(
    table: Table,
    trial_count: int,
    worker_count: int,
    seed: int,
    warm_start_configs: Sequence[Sequence[Params]] = (),
    algorithm: str = "auto",
) -> tuple[Run, Scheduler]:
    lookup = CurveLookup(table)
    step_costs = []

    def evaluate_step(params: Params, step: int) -> tuple[dict[str, float], float]:
        loss, cost = lookup.evaluate_step(params, step)
        step_costs.append(cost)
        return {"loss": loss}, cost

    study = Study(Objective("loss", "minimize"), table.step_count)
    executor = SimulatedExecutor(evaluate_step, [None] * worker_count)
    space = Space({name: Float(0, 1) for name in table.parameter_names})
    sampler = Sampler(
        space, method="bayes", grid=[], seed=seed, eta=ETA, warm_start_configs=warm_start_configs, algorithm=algorithm
    )
    scheduler = Scheduler(study, sampler, rungs=compute_rung_epochs(1, ETA, table.step_count), trials=trial_count)
    Tuner(Recorder(study, lambda: executor.now), scheduler, executor, is_cluster=True).run_trials()
    best_trial = next(iter(study.rank_trials()), None)
    loss = min(best_trial.curve.values) if best_trial else math.inf
    row = lookup.get_row(best_trial.params) if best_trial else None
    allocated_seconds = sum(executor.release_times.get(worker, executor.now) for worker in executor.gpu_ids)
    run = {
        "table": table.name,
        "cost": sum(step_costs),
        "loss": loss,
        "row": row,
        "regret": table.compute_regret(loss, row),
        "time": executor.now,
        "busy": sum(step_costs) / allocated_seconds,
    }
    return run, scheduler


def replay_labsweep(path: Path, paths: list[Path], seed: int, arguments: argparse.Namespace) -> Run:
    """With --from, the sweep is warm-started from a sweep of the next table in its family."""
    table = Table(path)
    warm_start_configs = []
    if arguments.source:
        family = [other for other in paths if other.stem.startswith(table.family)]
        source = Table(family[(family.index(path) + 1) % len(family)])
        if arguments.source == "unrelated":  # reverse every range, and assign it to another parameter
            source.configs = 1 - np.roll(source.configs, 1, axis=1)
        _, scheduler = simulate_sweep(source, arguments.trials, arguments.workers, -1 - seed)
        warm_start_configs = [scheduler.get_warm_start_configs()]
    return simulate_sweep(table, arguments.trials, arguments.workers, seed, warm_start_configs, arguments.sampler)[0]


def replay_peer(
    name: str, window: int, path: Path, seeds: range, budget: float, arguments: argparse.Namespace
) -> list[Any]:
    """Return an array for each seed, with a row of (total cost, regret) for each change of its selection."""
    python = arguments.syne_python if name.startswith("syne") else sys.executable
    options = ["--workers", arguments.workers, "--budget", budget, "--window", window, "--seeds", *seeds]
    command = [python, Path(__file__).with_name("replay_peers.py"), name, path, *options]
    lines = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return [np.array(json.loads(line)["improvements"]) for line in lines if line.startswith("{")]


def compute_cost_to_reach(regret: float, curves: list[Any]) -> float:
    """Return the lowest cost at which the mean of `curves` is at most `regret`, or infinity if it never is."""
    costs = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    means = np.mean([curve[np.searchsorted(curve[:, 0], costs, "right") - 1, 1] for curve in curves], 0)
    return float(costs[means <= regret][0]) if means.min() <= regret else math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--tables", default="*", help="a pattern for the tables' names")
    parser.add_argument("--from", dest="source", choices=["related", "unrelated"], help="warm-start from another sweep")
    parser.add_argument("--sampler", default="auto", help="as for `sweep`")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, all that can run")
    parser.add_argument("--peer-budget", type=float, default=4, help="as a multiple of labsweep's cost")
    parser.add_argument("--syne-python", help="a Python that has Syne Tune")
    parser.add_argument("--json", action="store_true", help="print labsweep's runs, and run no peer")
    arguments = parser.parse_args()
    if not (paths := sorted(arguments.directory.glob(f"{arguments.tables}.npz"))):
        parser.error(f"{arguments.directory} has no table {arguments.tables}.npz")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    parallel = Parallel(n_jobs=-1)
    runs = parallel(delayed(replay_labsweep)(path, paths, seed, arguments) for path in paths for seed in seeds)
    if arguments.json:
        print(json.dumps(runs))
        return
    available_peers = [name for name in PEERS if arguments.syne_python or not name.startswith("syne")]
    families = defaultdict(list)
    for run in runs:
        families[run["table"].partition("-")[0]].append(run)
    for family, family_runs in families.items():
        cost, regret, time, busy = (
            statistics.fmean(run[key] for run in family_runs) for key in ("cost", "regret", "time", "busy")
        )
        standard_error = statistics.pstdev(run["regret"] for run in family_runs) / math.sqrt(len(family_runs))
        print(
            f"{family}: cost {cost:.0f}, regret {regret:.3f} ± {standard_error:.3f}, time {time:.0f}, busy {busy:.0%}"
        )
        tables = [path for path in paths if path.stem.partition("-")[0] == family]
        budget = arguments.peer_budget * cost
        for name in available_peers if arguments.peers is None else arguments.peers:
            peer_cost = math.inf
            for window in (1,) if Table(tables[0]).truths is None else PEER_WINDOWS:
                curves = parallel(delayed(replay_peer)(name, window, path, seeds, budget, arguments) for path in tables)
                peer_cost = min(peer_cost, compute_cost_to_reach(regret, [each for some in curves for each in some]))
            multiple = f"over {arguments.peer_budget:g}" if math.isinf(peer_cost) else f"{peer_cost / cost:.1f}"
            print(f"  {name:20} needs {multiple} times our cost", flush=True)


if __name__ == "__main__":
    main()
