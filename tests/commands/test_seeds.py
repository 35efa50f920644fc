"""${seed}, the seeds of `sweep confirm`, the arguments of `sweep retrain`, and a sweep file's `default`."""

import subprocess
from pathlib import Path
from unittest import mock

import pytest
from support import LOCAL_OPTIONS

import sweeps
from sweeps.commands.retrain import _override_epochs
from sweeps.commands.seed_variation import find_seed_params
from sweeps.config.space_overrides import apply_sweep_file
from sweeps.config.sweep_file import read_sweep_file
from sweeps.reporting.explanations import build_confirmation_rows
from sweeps.search.confirmation import rank_finalists
from sweeps.space.macros import expand_macros
from sweeps.space.space import Space

SCRIPT = """
import argparse, random
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--rounds", type=int, default=2)
args = parser.parse_args()
random.seed(args.seed)
for index in range(args.rounds):
    print("loss", args.x + random.random() / 10 - index)
"""
FILE = """
program: train.py
method: grid
metric: {name: loss, pattern: 'loss (.+)', goal: minimize}
parameters:
  x: {values: [1, 2], default: 2}
"""
SEED_PARAMETER = "  seed: {value: '${seed}'}\n"


def run_sweep(text):
    Path("train.py").write_text(SCRIPT)
    Path("sweep.yaml").write_text(text)
    return sweeps.run("sweep.yaml", out="out", **LOCAL_OPTIONS)


@pytest.mark.slow
def test_confirm_refuses_a_script_with_its_own_seed_until_the_file_passes_one():
    summary = run_sweep(FILE)
    assert [(trial.params, trial.baseline) for trial in summary.trials] == [({"x": 2}, True), ({"x": 1}, False)]
    journal = Path("out/journal.jsonl").read_bytes()
    with pytest.raises(sweeps.InputError, match=r'random\.seed\(args\.seed\).* Add `seed: \{value: "\$\{seed\}"\}`'):
        sweeps.confirm("out")
    assert Path("out/journal.jsonl").read_bytes() == journal and not Path("out/confirm").exists()

    Path("sweep.yaml").write_text(FILE + SEED_PARAMETER)
    confirmed = sweeps.confirm("out", seeds=2)
    assert [len(set(finalist["values"])) for finalist in confirmed.confirmed] == [2, 2]
    assert (confirmed.best.params, confirmed.best.value) == ({"x": 1}, summary.best.value)


@pytest.mark.slow
def test_a_trial_gets_its_own_seed_and_retrain_passes_only_arguments_that_exist():
    summary = run_sweep(FILE + SEED_PARAMETER)
    assert sorted(trial.params["x"] for trial in summary.trials) == [1, 2]
    assert len({int(trial.params["seed"]) for trial in summary.trials}) == 2
    output = subprocess.run(["out/best/command.sh"], capture_output=True, text=True, check=True).stdout
    assert float(output.split()[-1]) == summary.best.value

    with pytest.raises(sweeps.InputError, match=r"ends after 2 reports.* --set NAME=VALUE"):
        sweeps.retrain("out", epochs=4)
    longer = sweeps.retrain("out", set={"rounds": "4"})
    assert longer.best.params == summary.best.params | {"rounds": 4}
    assert longer.trials[0].history[:2] == summary.trials[summary.best.trial].history
    Path("train.py").write_text(SCRIPT.replace('"--rounds"', '"--num-epochs", dest="rounds"'))
    reseeded = sweeps.retrain("out", epochs=3, seed=5).trials[0]
    assert (reseeded.params, reseeded.length) == ({"x": 1, "seed": 5, "num-epochs": 3}, 3)


def test_retrain_does_not_take_inner_epochs_for_the_programs_length():
    with mock.patch("sweeps.commands.retrain._is_program", return_value=True):
        sweep = mock.Mock(config=mock.Mock(unit="report"))
        params, _ = _override_epochs(sweep, None, {"update_epochs": 4, "num_epochs": 2}, 300)
    assert params == {"update_epochs": 4, "num_epochs": 300}


def test_a_macro_keeps_its_type_only_as_a_whole_value():
    value = {"a": "${seed}", "b": ["run-${seed}", 1.5, None]}
    assert expand_macros(value, {"${seed}": 7}) == {"a": 7, "b": ["run-7", 1.5, None]}


@pytest.mark.parametrize("declared", [0, "${seed}", sweeps.Int(1, 9), sweeps.Choice([1, 2])])
@pytest.mark.parametrize(("text", "expected"), [("5", 5), ("${seed}", "${seed}")])
def test_a_seed_parameter_can_be_pinned_to_a_number_or_the_macro(declared, text, expected):
    assert Space({"seed": declared}).pin_values({"seed": text}).get_baseline() == {"seed": expected}


def test_confirm_varies_only_the_seed_of_training():
    params = {"seed": 1, "trainer.random_seed": None, "data.seed": 1, "split_seed": 1, "seeds": 3, "env.seed": "auto"}
    expected = {"seed": "${seed}", "trainer.random_seed": "${seed}", "name": "run-${seed}"}
    assert find_seed_params([params], Space({"name": "run-${seed}", "other": "text"})) == expected


def test_runs_without_variance_give_no_verdict():
    finalists = rank_finalists({0: [0.5, 0.5], 1: [0.2, 0.2]}, "minimize")
    assert [finalist["within_noise"] for finalist in finalists] == [None, None]
    summary = mock.Mock(confirmed=finalists, trials=[mock.Mock(baseline=False)] * 2)
    assert [row[-1] for row in build_confirmation_rows(summary)] == ["the seed had no effect"] * 2


def read_parameters(text):
    Path("space.yaml").write_text(f"parameters: {text}")
    return read_sweep_file(Path("space.yaml"))


def test_a_files_default_takes_precedence_over_the_tasks():
    space = Space({name: sweeps.Float(0, 1, default=0.25) for name in "ab"} | {"c": sweeps.Choice(["yes", "no"])})
    sweep_file = read_parameters(
        "{a: {min: 0, max: 0.5, default: 1e-3}, b: {min: 0, max: 0.9}, c: {values: [yes, no], default: no}}"
    )
    assert apply_sweep_file(sweep_file, space, space)[0].get_baseline() == {"a": 0.001, "b": 0.25, "c": "no"}


@pytest.mark.parametrize(
    "entry",
    [
        "values: [a, b], default: c",
        "values: [1, 2], default: 3",
        "min: 1, max: 5, default: 9",
        "min: 1, max: 5, default: x",
    ],
)
def test_a_default_that_the_parameter_cannot_take_is_refused(entry):
    with pytest.raises(sweeps.InputError, match=r"parameters\.p: default: "):
        read_parameters(f"{{p: {{{entry}}}}}")
