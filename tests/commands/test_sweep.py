"""End-to-end tests of `sweep TASK` and `sweep debug`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
from support import (
    COUNTER_TASK,
    LOCAL,
    LOCAL_OPTIONS,
    ROOT,
    check_counter_sweep,
    make_faulty_task,
    read_events,
    run_cli,
    run_cli_json,
    start_cli,
    wait_for_exit,
    write_task,
)

import sweeps
from sweeps.errors import EpochLimitError
from sweeps.executors.resources import count_usable_cores


def test_digits_sweep(digits_sweep):
    best, trials = digits_sweep["best"], digits_sweep["trials"]
    directory = Path(digits_sweep["dir"])
    assert (digits_sweep["state"], digits_sweep["metric"], len(trials)) == ("finished", "val_accuracy", 10)
    assert directory.parent.name == "runs"
    assert best["test"]["accuracy"] > 0.97
    assert (trials[0]["baseline"], len(trials[0]["history"])) == (True, 6)
    assert {trial["state"] for trial in trials} == {"complete", "pruned"}
    assert digits_sweep["epochs_run"] + digits_sweep["epochs_saved"] == 60
    epochs = [(-e["val_accuracy"], e["val_loss"], t["number"], e["epoch"]) for t in trials for e in t["history"]]
    assert (-best["value"], best["trial"], best["epoch"]) == (min(epochs)[0], *min(epochs)[2:])
    assert {"model.safetensors", "model.json", "model.pt2"} <= {path.name for path in (directory / "best").iterdir()}
    assert len(list((directory / "checkpoints").iterdir())) == 3
    assert [path for path in directory.rglob("*") if path.is_file() and bytes(directory) in path.read_bytes()] == []


def test_optuna_loads_the_study(digits_sweep):
    backend = optuna.storages.journal.JournalFileBackend(f"{digits_sweep['dir']}/optuna.log")
    study = optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(backend))
    assert (len(study.trials), study.best_value) == (10, digits_sweep["best"]["value"])
    assert [trial.params for trial in study.trials] == [trial["params"] for trial in digits_sweep["trials"]]


def test_debug_reproduces_a_promoted_trial_exactly_without_ray_or_wandb(digits_sweep):
    promoted = next(trial for trial in digits_sweep["trials"][1:] if trial["state"] == "complete")
    arguments = ("debug", digits_sweep["dir"], "--trial", promoted["number"], "--json")
    result = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": 1})
    assert json.loads(result.stdout)["trials"][0]["history"] == promoted["history"]
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "torch" in imported and not imported & {"ray", "wandb"}


def test_debug_supports_breakpoints_full_tracebacks_and_post_mortem(tmp_path):
    task = write_task(tmp_path, COUNTER_TASK.replace("    pass\n", "    breakpoint()\n    return 1 / 0\n"))
    process = start_cli("debug", task, "--set", "x=0.25", "--pdb", stdin=subprocess.PIPE)
    result = wait_for_exit(process, status=1, input="p trial.params\nc\np epoch + 100\nq\n")
    assert "{'x': 0.25}" in result.stdout and "101" in result.stdout
    assert re.search("Traceback.*in train.*in inject_fault.*ZeroDivisionError", result.stderr, re.DOTALL)


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs two cores")
def test_idle_cores_are_reassigned_during_a_job(tmp_path):
    delay = """
        import torch
        if trial.number == 0 and torch.get_num_threads() == 1: time.sleep(1)
    """
    task = write_task(tmp_path, make_faulty_task(delay))
    summary = run_cli_json(task, "--trials", 2, "--cpus", 2, "--no-early-stop", "--epochs", 60, *LOCAL)
    progress = [event for event in read_events(summary["dir"], "progress") if event["trial"] == 0]
    threads = [epoch["threads"] for event in progress for epoch in event["epochs"]]
    assert threads == sorted(threads) and (threads[0], threads[-1]) == (1, 2)


def test_a_seed_determines_a_one_worker_sweep_on_either_executor(counter_task):
    check_counter_sweep(
        first := run_cli_json(counter_task, "--trials", 12, "--cpus", 1, "--seed", 5, "--wandb", "off"), 12
    )
    second = sweeps.run(counter_task, trials=12, cpus=1, seed=5, **LOCAL_OPTIONS)
    assert [(t.params, t.history) for t in second.trials] == [(t["params"], t["history"]) for t in first["trials"]]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_ray_stays_on_loopback(counter_task):
    run_cli(
        counter_task, "--trials", 2, prefix=["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", "trace"]
    )
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', Path("trace").read_text())
    assert "127.0.0.1" in addresses and set(addresses) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.slow
def test_a_task_has_the_same_environment_in_a_sweep_and_in_debug_mode(tmp_path):
    project = tmp_path / "мой [проект] 実験"
    write_task(project, "WIDTH = 3", "code/models/tiny.py")  # no __init__.py
    write_task(project, "", "sweeps/notes.yaml")
    write_task(project, "0.5", "offset.txt")
    source = """
        import os, threading, torch, sweeps
        from pathlib import Path
        from torch.utils.data import DataLoader
        from models.tiny import WIDTH
        LOCK = threading.Lock()
        print("imported")

        def load():
            with open("loads", "a") as loads:
                loads.write("once")
            return torch.arange(8.0)

        SPACE = {"größe [x]": sweeps.Choice(["[red]a", "b"])}

        @sweeps.task(space=SPACE, metric="m", goal="maximize", epochs=3, data=load)
        def train(trial):
            assert str(Path.home()) == os.environ["EXPECTED_HOME"]
            trial.data.add_(float(Path("offset.txt").read_text()))  # in place; must not affect other trials
            for epoch in trial.epochs():
                with LOCK:
                    os.write(1, b"from native code\\n")
                total = sum(batch.sum() for batch in DataLoader(trial.data, batch_size=4, num_workers=2))
                trial.report(m=total + WIDTH)
    """
    write_task(project, source, "code/my task.py")
    (temp := tmp_path / ("long" * 30)).mkdir()
    context = {"cwd": project, "env": {"EXPECTED_HOME": Path.home(), "TMPDIR": temp}}
    result = run_cli("code/my task.py", "--trials", 5, "--out", "out [1]/", "--wandb", "off", **context)
    assert "exhausted after 2 configurations" in result.stdout and "[red]a" in result.stdout
    assert (project / "loads").read_text() == "once"
    assert "from native code" in run_cli("show", "out [1]", "--trial", 0, **context).stdout
    assert "from native code" not in result.stdout + result.stderr
    assert list(temp.glob("lsw-*")) == []
    trials = sweeps.show(project / "out [1]").trials + run_cli_json("debug", "code/my task.py", **context)["trials"]
    assert {epoch["m"] for trial in trials for epoch in trial["history"]} == {35}


@pytest.mark.slow
def test_labsweeps_modules_and_the_users_do_not_shadow_each_other(tmp_path):
    write_task(tmp_path, "", "models/mine.py")
    write_task(tmp_path, "raise SystemExit('imported the wrong module')", "data_modules.py")
    program = "import models.mine, sweeps; print(sweeps.debug('logistic', epochs=1).state)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "finished\n"


@pytest.mark.slow
def test_disk_and_memory_usage_are_bounded_over_many_trials(tmp_path):
    source = """
        import os, psutil, sweeps, torch

        @sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=3, reuse_process=True)
        def train(trial):
            model = torch.nn.Linear(500, 500)
            model.cycle = [model]
            for epoch in trial.epochs(model=model):
                checkpoint_count = len(os.listdir("out/checkpoints")) if os.path.exists("out/checkpoints") else 0
                memory = psutil.Process().memory_info().rss / 1e6
                trial.report(loss=trial.params["x"], memory=memory, checkpoint_count=checkpoint_count)
    """
    summary = run_cli_json(
        write_task(tmp_path, source), "--trials", 200, "--cpus", 1, "--keep", 2, "--out", "out", *LOCAL
    )
    first_epochs = [trial["history"][0] for trial in summary["trials"]]
    assert max(epoch["checkpoint_count"] for epoch in first_epochs) <= 15
    assert first_epochs[-1]["memory"] - first_epochs[30]["memory"] < 40  # a leak of its model would be 170 MB
    assert sorted(int(path.name) for path in Path("out/checkpoints").iterdir()) == sorted(summary["ranking"][:2])


@pytest.mark.slow
def test_a_time_budget_alone_limits_the_trial_count_and_completes_the_best_trial(counter_task):
    summary = run_cli_json(counter_task, "--time", "45s", *LOCAL, env={"EPOCH_SECONDS": 0.05})
    check_counter_sweep(summary, len(summary["trials"]))
    assert summary["reason"] == "time" and len(summary["trials"]) > 20
    assert summary["seconds"] < 45


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cifar --gpus 2 --trials 4", r"2 GPUs, but this machine has 0.*\n.*sweep cifar --gpus 0 --trials 4"),
        ("digits --cpus=9999", r"9999 CPU cores.*\n.*sweep digits --cpus \d+"),
        ("cifar", r"Cannot download cifar-10-python.tar.gz"),
        ("digts", "Did you mean 'digits'"),
        ("digits --trails 3", "--trails.*--trials"),
        ("digits --set lr", "not NAME=VALUE"),
        ("digits --address 127.0.0.1:1", "Cannot reach a Ray cluster"),
    ],
)
def test_bad_input_prints_one_message_and_creates_no_file(arguments, message):
    result = run_cli(*arguments.split(), status=2)
    assert re.search(message, result.stderr) and "Traceback" not in result.stderr
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("cifar", {"model": "lenett"}, "Did you mean 'lenet'"),
        ("digits", {"set": {"dropot": 0}}, "Did you mean 'dropout'"),
        ("digits", {"set": {"dropout": 1.5}}, "dropout must be at least 0 and below 1"),
        ("digits", {"set": {"batch_size": 0}}, "batch_size must be"),
        ("digits", {"set": {"momentum": 2}}, "momentum must be below 1"),
        ("digits", {"set": {"optimizer": "muon"}}, "when model is softmax"),
        ("digits", {"model": "softmax", "set": {"width": 8}}, "applies only when model is cnn"),
        ("digits", {"set": {"epochs": 3}}, "Use --epochs 3"),
        ("digits", {"data": "."}, "takes no --data"),
        ("digits", {"min_epochs": 50}, "beyond the last epoch"),
        ("images", {}, "Add --data PATH"),
        ("cifar", {"data": "nowhere"}, "does not exist"),
        ("digits", {"out": ROOT}, "is not empty"),
        ("digits", {"out": ROOT / "README.md"}, "is a file"),
    ],
)
def test_bad_settings_fail_before_a_sweep_starts(task, options, message):
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.run(task, **options)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("start_sweep", [sweeps.run, sweeps.debug], ids=["run", "debug"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", epochs=9", "", "Give it epochs=N, or --epochs N"),
        ('{"x":', '{"num_epochs": sweeps.Int(2, 12), "x":', "Add --epochs 12"),
    ],
    ids=["no epoch count", "searched length exceeds it"],
)
def test_an_epoch_limit_error_leaves_no_directory_so_the_fixed_command_reuses_out(start_sweep, old, new, message):
    task = write_task(".", COUNTER_TASK.replace(old, new))
    options = {"trials": 2, "cpus": 1, **LOCAL_OPTIONS} if start_sweep is sweeps.run else {}
    with pytest.raises(EpochLimitError, match=message) as raised:
        start_sweep(task, out="out", **options)
    assert not Path("out").exists() and "resume" not in str(raised.value)
    assert start_sweep(task, out="out", epochs=12, **options).state == "finished"


def test_output_in_a_ray_jobs_working_directory_is_refused(counter_task, monkeypatch):
    (working_directory := Path("runtime_resources/working_dir_files/_ray_pkg_0")).mkdir(parents=True)
    monkeypatch.chdir(working_directory)
    for out in (None, "night"):
        with pytest.raises(sweeps.InputError, match="which Ray deletes"):
            sweeps.run(counter_task, out=out)


def test_debug_prefers_a_task_name_to_a_directory_of_that_name():
    sweeps.debug("logistic", epochs=1, out="logistic")
    assert sweeps.debug("logistic", epochs=2).epochs_run == 2
    assert sweeps.debug("logistic", trial=0).epochs_run == 1
