"""Compares `--repeats 5` on real cross-validation folds with a search that runs every fold of every configuration.

    python benchmarks/repeats.py --trials 30 --seeds 10

Each task searches C and gamma of a support vector machine on one of scikit-learn's data sets. The fits are cached and
replayed. A choice's loss is its mean over all five folds, and the noise is the standard error of such a mean.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable

from joblib import Parallel, delayed
from sklearn import datasets, model_selection, pipeline, preprocessing, svm

from sweeps import Int
from sweeps.executors.simulated import SimulatedExecutor
from sweeps.executors.tuner import Tuner
from sweeps.search.sampler import Sampler
from sweeps.search.scheduler import Scheduler
from sweeps.space.objective import Objective
from sweeps.space.space import Params, Space
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import Study

FOLD_COUNT = 5
MAX_EXAMPLE_COUNT = 500
MODELS = {"digits": svm.SVC, "breast_cancer": svm.SVC, "wine": svm.SVC, "diabetes": svm.SVR}
SPACE = {"log2_c": Int(-3, 10), "log2_gamma": Int(-13, 0), "fold": "${repeat}"}


def run_search(compute_loss: Callable[[Params], float], repeat_count: int, trial_count: int, seed: int) -> Study:
    study = Study(Objective("loss", "minimize"), 1, seed, repeat_count=repeat_count)
    executor = SimulatedExecutor(lambda params, _: ({"loss": compute_loss(params)}, 1), [None] * 2)
    sampler = Sampler(Space(SPACE), method="bayes", grid=[], seed=seed, eta=3)
    scheduler = Scheduler(study, sampler, rungs=[1], trials=trial_count)
    Tuner(Recorder(study, lambda: executor.now), scheduler, executor).run_trials()
    return study


def compare_searches(name: str, trial_count: int, seeds: range) -> str:
    inputs, targets = (array[:MAX_EXAMPLE_COUNT] for array in getattr(datasets, f"load_{name}")(return_X_y=True))
    folds = list(model_selection.KFold(FOLD_COUNT, shuffle=True, random_state=seeds[0]).split(inputs))

    @functools.cache
    def compute_fold_loss(log2_c: int, log2_gamma: int, fold: int) -> float:
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), MODELS[name](C=2**log2_c, gamma=2**log2_gamma))
        train, test = folds[fold]
        return float(1 - model.fit(inputs[train], targets[train]).score(inputs[test], targets[test]))

    def compute_losses(params: Params) -> list[float]:
        return [compute_fold_loss(**params | {"fold": fold}) for fold in range(FOLD_COUNT)]

    costs, excesses, noises = [], [], []
    for seed in seeds:
        study = run_search(lambda params: compute_fold_loss(**params), FOLD_COUNT, trial_count, seed)
        reference = run_search(lambda params: statistics.fmean(compute_losses(params)), 1, trial_count, seed)
        losses, reference_losses = (compute_losses(each.rank_trials()[0].params) for each in (study, reference))
        costs.append(len(study.trials) / (FOLD_COUNT * trial_count))
        excesses.append(statistics.fmean(losses) - statistics.fmean(reference_losses))
        noises.append(statistics.stdev(reference_losses) / math.sqrt(FOLD_COUNT))
    within_count = sum(excess <= noise for excess, noise in zip(excesses, noises, strict=True))
    return (
        f"{name}: {statistics.fmean(costs):.0%} of the fits; loss {statistics.fmean(excesses):+.4f}, with noise "
        f"{statistics.fmean(noises):.4f}; within noise or better in {within_count} of {len(seeds)} runs"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(*Parallel(n_jobs=-1)(delayed(compare_searches)(name, arguments.trials, seeds) for name in MODELS), sep="\n")


if __name__ == "__main__":
    main()
