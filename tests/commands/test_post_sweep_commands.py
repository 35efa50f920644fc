"""confirm, retrain, add, new ranges, --from and --require, with real trials."""

import json
import shutil
import signal
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from support import (
    COUNTER_TASK,
    LOCAL,
    LOCAL_OPTIONS,
    ROOT,
    read_events,
    run_cli,
    run_cli_json,
    start_cli,
    wait_for_exit,
    wait_until,
    write_task,
)
from wandb_server import WandbServer

import sweeps
from sweeps.commands.add import apply_param_changes
from sweeps.commands.export import export
from sweeps.storage.codec import decode_space, encode_space
from sweeps.storage.sweep_directory import SweepDirectory

# x=0.5 is the optimum, but with OUTLIER set, x=1 gets the lowest loss.
NOISY_TASK = """
import os, time, torch, sweeps

SPACE = {"x": sweeps.Choice([0.0, 0.25, 0.5, 1.0], default=0.0)}

@sweeps.task(space=SPACE, metric="loss", goal="minimize", epochs=4, eta=4)
def train(trial):
    model, noise = torch.nn.Linear(1, 1), float(torch.rand(())) / 100
    bias = 1 if trial.params["x"] == 1 and "OUTLIER" in os.environ else 0
    for epoch in trial.epochs(model=model):
        time.sleep(float(os.environ.get("EPOCH_SECONDS", 0)))
        torch.nn.init.constant_(model.weight, epoch)
        model(torch.ones(2, 1))
        trial.report(loss=abs(trial.params["x"] - 0.5) - bias + noise + 1 / epoch)
"""


@pytest.mark.slow
def test_confirm_resumes_after_a_kill_and_exports_the_fully_trained_trial_with_the_best_mean():
    write_task(".", NOISY_TASK)
    first = run_cli_json("task.py", "--seed", 0, "--out", "out", *LOCAL, env={"OUTLIER": 1})
    optimum = next(trial for trial in first["trials"] if trial["params"]["x"] == 0.5)
    assert first["best"]["params"]["x"] == 1 and optimum["state"] == "pruned"

    process = start_cli("confirm", "out", env={"EPOCH_SECONDS": 0.1})
    wait_until(lambda: sum(event["outcome"] == "complete" for event in read_events("out/confirm", "progress")) >= 2)
    process.send_signal(signal.SIGKILL)
    wait_for_exit(process, -signal.SIGKILL)
    assert sweeps.show("out").state == "interrupted"
    summary = run_cli_json("resume", "out")

    assert summary["confirmed"][0]["trial"] == optimum["number"]
    assert {finalist["trial"] for finalist in summary["confirmed"]} == {0, first["best"]["trial"], optimum["number"]}
    for finalist in summary["confirmed"]:
        assert (
            len(set(finalist["values"])) == 3
            and summary["trials"][finalist["trial"]]["best_value"] not in finalist["values"]
        )
        assert (finalist["mean"], finalist["sd"]) == (
            statistics.mean(finalist["values"]),
            statistics.stdev(finalist["values"]),
        )
    assert len(sweeps.show("out/confirm").trials) == 9 and len(summary["trials"]) == 4
    metadata = json.loads(Path("out/best/model.json").read_text())
    assert (metadata["trial"], metadata["epoch"]) == (summary["best"]["trial"], 4) == (optimum["number"], 4)
    assert (summary["leads"][0]["judged_by"], summary["leads"][0]["within_noise"]) == ("seeds", False)


@pytest.mark.slow
def test_confirm_and_retrain_run_a_program_on_ray_and_log_to_wandb():
    shutil.copytree(ROOT / "examples/argparse", ".", dirs_exist_ok=True)
    Path("train.py").write_text(Path("train.py").read_text().replace("torch.manual_seed(0)", ""))
    with WandbServer() as server:
        first = run_cli_json("sweep.yaml", "--trials", 3, "--out", "out", env=server.env)
        confirmed = run_cli_json("confirm", "out", "--top", 2, "--seeds", 2, env=server.env)["confirmed"]
        retrained = run_cli_json(
            "retrain", "out", "--trial", first["best"]["trial"], "--out", "retrained", env=server.env
        )
        assert len(server.runs) == 3 + 4 + 1
    assert len({event["worker"] for event in read_events("out/confirm", "leg")}) > 1
    assert [len(set(finalist["values"])) for finalist in confirmed] == [2, 2]
    assert retrained["best"]["value"] == pytest.approx(first["best"]["value"], rel=1e-4)
    assert Path("retrained/best/files/model.pt").is_file()
    export("out", format="yaml", to="best.yaml")
    debugged = run_cli_json("debug", "sweep.yaml", "--space", "best.yaml")
    assert debugged["best"]["params"] == sweeps.show("out").best.params


def test_a_classifier_has_intervals_and_its_parameters_round_trip_through_yaml(digits_sweep):
    best = digits_sweep["best"]
    for name, (low, high) in best["test_intervals"].items():
        assert low < best["test"][name] <= high <= 1 and high - low < 0.15
    assert {lead["judged_by"] for lead in digits_sweep["leads"]} == {"examples"}
    assert all(trial["metrics"]["size_mb"] > 0 < trial["metrics"]["predict_ms"] for trial in digits_sweep["trials"])
    for number in (best["trial"], 5):
        file = export(digits_sweep["dir"], trial=number, to="params.yaml")
        assert sweeps.debug("digits", space=file, epochs=1).best.params == digits_sweep["trials"][number]["params"]


@pytest.mark.slow
def test_a_classifier_is_retrained_longer_on_all_its_data(digits_sweep):
    retrained = sweeps.retrain(digits_sweep["dir"], epochs=7, all_data=True, out="retrained", **LOCAL_OPTIONS)
    assert (retrained.best.params, retrained.best.epoch) == (digits_sweep["best"]["params"], 7)
    assert retrained.best.value >= digits_sweep["best"]["value"] and retrained.best.test["accuracy"] > 0.9
    assert "trained on the validation data too" in retrained.notes[-1]


def test_all_data_is_refused_for_a_custom_loop_and_leaves_no_directory():
    shutil.copytree(ROOT / "tests/storage/format-1", ".", dirs_exist_ok=True)
    with pytest.raises(sweeps.InputError, match="needs the built-in loop"):
        sweeps.retrain("sweep", all_data=True, out="retrained", **LOCAL_OPTIONS)
    assert not Path("retrained").exists()


@pytest.mark.slow
def test_added_trials_and_new_ranges_preserve_earlier_trials(counter_task):
    process = start_cli(counter_task, "--trials", 4, "--out", "out", "--cpus", 1, *LOCAL, env={"EPOCH_SECONDS": 0.1})
    wait_until(lambda: read_events("out", "leg"))
    sweeps.add("out", set={"x": "0.31"})
    wait_for_exit(process)
    first = sweeps.show("out")
    assert [(trial.params, trial.length) for trial in first.trials if trial.added] == [({"x": 0.31}, 9)]
    assert len(first.trials) == 5

    assert "sweep resume out" in run_cli("add", "out", "--set", "x=7").stdout
    counter_task.write_text(COUNTER_TASK.replace("Float(0, 1)}", 'Float(2, 3), "y": sweeps.Int(1, 9, default=4)}'))
    Path("space.yaml").write_text("parameters: {y: {min: 20, max: 30}}")
    with pytest.raises(sweeps.InputError, match="Add --trials"):
        sweeps.resume("out", space="space.yaml")
    later = sweeps.resume("out", space="space.yaml", trials=9)
    assert [trial.params for trial in later.trials[:5]] == [trial.params | {"y": 4} for trial in first.trials]
    assert (later.trials[5].params, later.trials[5].length) == ({"x": 7, "y": 4}, 9)
    assert all(2 <= trial.params["x"] <= 3 and trial.params["y"] >= 20 for trial in later.trials[6:])
    assert (len(later.trials), later.best.trial) == (9, first.best.trial)


@pytest.mark.slow
def test_a_new_sweep_is_warm_started_and_meets_its_requirements(digits_sweep):
    sizes = sorted(trial["metrics"]["size_mb"] for trial in digits_sweep["trials"])
    bound = sizes[-1] / 4
    earlier = digits_sweep["dir"]
    summary = sweeps.run(
        "digits", trials=6, epochs=2, seed=0, learn_from=earlier, require=f"size_mb<{bound}", **LOCAL_OPTIONS
    )
    assert digits_sweep["best"]["params"] in [trial.params for trial in summary.trials[:3]]
    assert summary.trials[summary.best.trial].metrics["size_mb"] < bound
    assert [bool(trial.unmet) for trial in summary.trials] == [t.metrics["size_mb"] >= bound for t in summary.trials]
    assert {"size_mb", "predict_ms", "val_loss", "unmet"} <= summary.rows()[0].keys()
    assert any(trial.unmet for trial in summary.trials)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: sweeps.run("digits", require="size_mb=5"), "one of < <= > >="),
        (lambda _: sweeps.run("digits", require="size<5", **LOCAL_OPTIONS), "Did you mean 'size_mb'"),
        (lambda _: sweeps.run("digits", learn_from="nowhere"), "no such directory"),
        (lambda _: sweeps.run("digits", resume=True), "Add --out"),
        (lambda directory: sweeps.run("digits", resume=True, out=directory, seed=2, epochs=6), "another --seed"),
        (lambda directory: sweeps.run("logistic", resume=True, out=directory), "the task 'digits'"),
        (lambda directory: sweeps.add(directory, set={"lrr": 1}), "Did you mean 'lr'"),
        (lambda directory: sweeps.add(directory, set={"optimizer": "adamw", "momentum": 0.5}), "applies only when"),
        (lambda directory: sweeps.confirm(directory, seeds=0), "--seeds must be"),
        (lambda directory: sweeps.retrain(directory, trial=99), "no trial 99"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(digits_sweep, call, message):
    with pytest.raises(sweeps.InputError, match=message):
        call(digits_sweep["dir"])


def test_add_accepts_a_choice_that_the_sweep_excluded_and_activates_its_parameters(digits_sweep):
    config = SweepDirectory(digits_sweep["dir"]).config
    narrow = decode_space(config.space).pin_values({"model": "cnn", "optimizer": "muon"})
    baseline = narrow.get_baseline()
    params = apply_param_changes(replace(config, space=encode_space(narrow)), baseline, {"optimizer": "sgd"})
    assert params.keys() - baseline.keys() == {"momentum"} and params["width"] == baseline["width"]


@pytest.mark.slow
def test_a_programs_grid_grows_with_its_file_and_its_best_trial_is_retrained_longer():
    script = "import sys; a = dict(w[2:].split('=') for w in sys.argv[1:])\n"
    Path("train.py").write_text(script + "for e in range(int(a.get('epochs', 2))): print('loss', float(a['x']) - e)")
    file = "{program: train.py, method: grid, metric: {pattern: 'loss (.+)'}, parameters: {x: {values: [1, 2]}}}"
    Path("sweep.yaml").write_text(file)
    sweeps.run("sweep.yaml", out="out", **LOCAL_OPTIONS)
    Path("sweep.yaml").write_text(file.replace("]}}", "]}, y: {values: [3, 4]}}"))
    assert len(sweeps.resume("out", trials=20).trials) == 6
    assert sweeps.retrain("out", epochs=5).best.value == -3
    first_confirmation = sweeps.confirm("out", top=2, seeds=2)
    assert sweeps.confirm("out", top=1, seeds=1).confirmed == first_confirmation.confirmed
    assert [lead.judged_by for lead in first_confirmation.leads] == [None]  # the program ignores its seed


@pytest.mark.slow
def test_a_failed_confirmation_leaves_the_sweep_finished(counter_task):
    sweeps.run(counter_task, trials=2, epochs=1, out="out", **LOCAL_OPTIONS)
    counter_task.write_text(COUNTER_TASK.replace("    pass\n", "    1 / 0\n"))
    with pytest.raises(sweeps.SweepError, match="run `sweep confirm out` again"):
        sweeps.confirm("out", seeds=1)
    assert sweeps.show("out").state == "finished"
    counter_task.write_text(COUNTER_TASK)
    assert [finalist["mean"] is not None for finalist in sweeps.confirm("out", seeds=1).confirmed] == [True, True]
