"""Sweeps with Ray Tune and Optuna, written as their documentation suggests. compare.py and same_code.py run this.

Each epoch appends the time and its loss to losses.txt. With a deadline, that file is the only result.
"""

import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import optuna
import plain_script
import spaces
import torch


class SweepResult(NamedTuple):
    best_params: dict[str, Any]
    best_weights: Any
    epoch_count: int
    lowest_loss: float


def iter_epochs(workload: str, data_path: Path, params: dict[str, Any]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Yield each epoch's validation loss and weights."""
    if workload == "empty":
        yield from ((params["lr"] + 1 / epoch, {}) for epoch in range(1, spaces.EPOCHS + 1))
        return
    if workload in spaces.SAME_CODE:
        recipe, is_program = spaces.SAME_CODE[workload]
        params = params | {"recipe": recipe}
        if not is_program:
            yield from ((loss, {}) for loss in plain_script.train(data_path, **params))
            return
        flags = [f"--{name}={value}" for name, value in params.items()]
        command = [sys.executable, plain_script.__file__, f"--data={data_path}", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}) as script:
            try:
                yield from ((float(line.split()[1]), {}) for line in script.stdout or ())
            finally:
                script.kill()
        return
    import workloads  # imports torchvision, which would slow down the other workloads

    model = workloads.build_network(workload, params)
    validation = workloads.load_split(data_path, "val")
    optimizer = torch.optim.SGD(model.parameters(), params["lr"], momentum=0.9)
    loader = torch.utils.data.DataLoader(workloads.load_split(data_path, "train"), params["batch_size"], shuffle=True)
    for _ in range(spaces.EPOCHS):
        workloads.train_epoch(model, optimizer, loader)
        yield workloads.evaluate_model(model, validation)[0], model.state_dict()


def record_loss(directory: Path, loss: float) -> None:
    with (directory / "losses.txt").open("a") as file:
        file.write(f"{time.time()} {loss}\n")


def run_ray_tune(
    workload: str,
    data_path: Path,
    trial_count: int,
    seed: int,
    directory: Path,
    deadline: float | None,
    reuse_actors: bool,
) -> SweepResult | None:
    # These keep Ray on loopback and away from cloud metadata addresses; they do not change its speed.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {"HOME": str(directory), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    import ray
    from ray import tune
    from ray.air.integrations.wandb import WandbLoggerCallback
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    def train_trial(params: dict[str, Any]) -> None:
        for loss, weights in iter_epochs(workload, data_path, params):
            record_loss(directory, loss)
            with tempfile.TemporaryDirectory() as temp:
                if weights:
                    torch.save(weights, Path(temp, "weights.pt"))
                tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(temp) if weights else None)

    ray.init(address="local", include_dashboard=False)
    space = spaces.SPACES[workload].items()
    last_epoch, eta = spaces.get_schedule(workload)
    wandb_options: dict[str, Any] = {"upload_timeout": 1} if deadline else {}  # nothing after the deadline is measured
    results = tune.Tuner(
        train_trial,
        param_space={name: tune.choice(v) if isinstance(v, list) else tune.loguniform(*v) for name, v in space},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            search_alg=OptunaSearch(seed=seed),
            scheduler=ASHAScheduler(max_t=last_epoch, grace_period=1, reduction_factor=eta),
            num_samples=trial_count,
            reuse_actors=reuse_actors,
            time_budget_s=deadline and max(1, deadline - time.time()),
        ),
        run_config=tune.RunConfig(
            storage_path=str(directory), callbacks=[WandbLoggerCallback("benchmark", **wandb_options)]
        ),
    ).fit()
    if deadline:
        return None
    best = results.get_best_result()
    weights = best.checkpoint and torch.load(Path(best.checkpoint.path, "weights.pt"))
    epoch_count = sum(result.metrics["training_iteration"] for result in results)
    return SweepResult(best.config, weights, epoch_count, results.get_dataframe("loss", "min")["loss"].min())


def _open_study(workload: str, directory: Path, seed: int) -> optuna.Study:
    return optuna.create_study(
        storage=optuna.storages.JournalStorage(
            optuna.storages.journal.JournalFileBackend(str(directory / "study.log"))
        ),
        study_name="benchmark",
        load_if_exists=True,
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(
            min_resource=1, reduction_factor=spaces.get_schedule(workload)[1]
        ),
    )


def _run_optuna_worker(
    workload: str, data_path: Path, trial_count: int, seed: int, directory: Path, deadline: float | None
) -> None:
    """Run trials until all processes together have started `trial_count`, so that no core is idle."""

    def objective(trial: optuna.Trial) -> float:
        params = {
            name: trial.suggest_categorical(name, v) if isinstance(v, list) else trial.suggest_float(name, *v, log=True)
            for name, v in spaces.SPACES[workload].items()
        }
        for epoch, (loss, weights) in enumerate(iter_epochs(workload, data_path, params), 1):
            record_loss(directory, loss)
            trial.report(loss, epoch)
            if epoch == spaces.get_schedule(workload)[0]:
                torch.save(weights, directory / f"{trial.number}.pt")
            elif trial.should_prune() or time.time() > (deadline or math.inf):
                raise optuna.TrialPruned
        return loss

    torch.set_num_threads(1)
    _open_study(workload, directory, seed).optimize(
        objective,
        timeout=deadline and deadline - time.time(),
        callbacks=[optuna.study.MaxTrialsCallback(trial_count, None)],
    )


def run_optuna(
    workload: str, data_path: Path, trial_count: int, seed: int, directory: Path, deadline: float | None
) -> SweepResult | None:
    """Run one process per core, without a cluster or W&B."""
    core_count = len(os.sched_getaffinity(0))
    study = _open_study(workload, directory, seed)
    with multiprocessing.get_context("fork").Pool(core_count) as pool:
        pool.starmap(
            _run_optuna_worker,
            [
                (workload, data_path, trial_count, seed * core_count + core, directory, deadline)
                for core in range(core_count)
            ],
        )
    if deadline:
        return None
    weights = torch.load(directory / f"{study.best_trial.number}.pt")
    losses = [loss for trial in study.trials for loss in trial.intermediate_values.values()]
    return SweepResult(study.best_params, weights, len(losses), min(filter(math.isfinite, losses)))


def main(
    peer: str,
    workload: str,
    data_path: Path,
    trial_count: int,
    seed: int,
    directory: Path,
    deadline: float | None = None,
) -> None:
    arguments = workload, data_path, trial_count, seed, directory, deadline
    result = run_optuna(*arguments) if peer == "optuna" else run_ray_tune(*arguments, peer == "stock-reuse")
    if not result:
        return
    params, weights, epoch_count, loss = result
    accuracy = None
    if weights:
        import workloads

        model = workloads.build_network(workload, params)
        model.load_state_dict(weights)
        accuracy = workloads.evaluate_model(model, workloads.load_split(data_path, "test"))[1]
    (directory / "result.json").write_text(json.dumps({"accuracy": accuracy, "epochs": epoch_count, "loss": loss}))


if __name__ == "__main__":
    deadline = float(sys.argv[7]) if sys.argv[7:] else None
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]), Path(sys.argv[6]), deadline)
