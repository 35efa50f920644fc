"""Each trial runs on the main thread of its own process, isolated from other trials."""

from pathlib import Path

import psutil
import pytest
from support import (
    COUNTER_TASK,
    LOCAL,
    check_counter_sweep,
    filter_running,
    read_events,
    run_cli,
    run_cli_json,
    write_task,
)

OPTIONS = ("--trials", 6, "--cpus", 1, "--seed", 0, "--out", "out", *LOCAL)


def test_trials_are_isolated_and_run_their_exit_handlers(tmp_path):
    source = """
        import atexit, os, signal, subprocess, sys, threading, torch, sweeps
        from torch.utils.data import DataLoader
        SEEN, START_DIRECTORY, NOISE = [], os.getcwd(), torch.rand(1).item()

        def log_event(*words):
            with open(f"{START_DIRECTORY}/events.log", "a") as file:
                print(*words, file=file)

        @sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=3)
        def train(trial):
            assert (SEEN, os.getcwd(), torch.get_default_dtype()) == ([], START_DIRECTORY, torch.float32)
            assert "LEAK" not in os.environ and threading.current_thread() is threading.main_thread()
            SEEN.append(1), os.chdir("/"), torch.set_default_dtype(torch.float64), os.environ.update(LEAK="1")
            signal.signal(signal.SIGUSR1, print)
            print("hello from", trial.number, end="")
            log_event("child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            atexit.register(log_event, "atexit", trial.number)
            loader, steps = DataLoader(range(4), num_workers=1, persistent_workers=True), 0
            try:
                for epoch in trial.epochs():
                    steps += len(list(loader))
                    trial.report(loss=trial.params["x"] + 1 / steps, noise=NOISE, order=hash("a") % 1000)
            finally:
                log_event("finally", trial.number)
    """
    summary = run_cli_json(write_task(tmp_path, source), *OPTIONS)
    assert {trial["state"] for trial in summary["trials"]} == {"complete", "pruned"}
    assert {job["start"] for job in read_events("out", "leg")} == {
        0,
        1,
    }  # a promoted trial continues in its paused process
    log_entries = [line.split() for line in Path("events.log").read_text().splitlines()]
    for kind in ("finally", "atexit"):
        assert sorted(int(number) for word, number in log_entries if word == kind) == list(range(6))
    assert not filter_running(
        psutil.Process(int(pid)) for word, pid in log_entries if word == "child" and psutil.pid_exists(int(pid))
    )
    assert Path("out/logs/trial-5.log").read_bytes() == b"hello from 5"
    assert "3 epochs match the sweep's" in run_cli("debug", "out", "--trial", summary["best"]["trial"]).stderr


@pytest.mark.parametrize(
    ("setup", "use", "import_count"),
    [
        ("", "0", 2),
        ("import concurrent.futures as f; P = f.ThreadPoolExecutor(1); P.submit(int)", "P.submit(int).result()", 4),
        ("f = lambda: torch.set_num_threads(2) or torch.ones(2**20).sum(); X = f()", "f() - X", 4),
        ("FILE = open(__file__, 'rb', 0)", "FILE.read(1) != b'#'", 4),
    ],
    ids=["plain", "thread", "openmp", "file"],
)  # fmt: skip
def test_fork_unsafe_file_is_imported_by_each_trial(tmp_path, setup, use, import_count):
    source = f"""#
import os, sys
assert "torch" not in sys.modules or os.environ.get("FORKED") != "no"
os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
import torch, sweeps
with open("imports", "a") as imports:
    imports.write("x")
{setup}

@sweeps.task(space={{"x": sweeps.Float(0, 1)}}, metric="loss", goal="minimize", epochs=1)
def train(trial):
    trial.report(loss={use})
"""
    env = {"FORKED": "no" if import_count == 2 else "yes"}
    summary = run_cli_json(write_task(tmp_path, source), *OPTIONS, "--trials", 2, "--trial-timeout", "20s", env=env)
    assert [trial["best_value"] for trial in summary["trials"]] == [0, 0]
    assert len(Path("imports").read_text()) == import_count


@pytest.mark.slow
def test_each_trial_starts_one_wandb_run_and_the_export_starts_none(tmp_path):
    source = """
        import torch, wandb, sweeps

        @sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=3)
        def train(trial):
            run, model = wandb.init(config=trial.params, mode="offline"), torch.nn.Linear(1, 1)
            for epoch in trial.epochs(model=model):
                model(torch.ones(2, 1))
                trial.report(loss=run.config["x"] + 1 / epoch, step=run.step)
                wandb.log({"epoch": epoch})
    """
    summary = run_cli_json(write_task(tmp_path, source), *OPTIONS, "--trials", 3)
    for trial in summary["trials"]:
        assert [(e["loss"], e["step"]) for e in trial["history"]] == [
            (trial["params"]["x"] + 1 / epoch, epoch - 1) for epoch in range(1, len(trial["history"]) + 1)
        ]
    assert len(list(Path("wandb").glob("offline-run-*"))) == 3 and Path("out/best/model.pt2").exists()


def test_editing_the_code_while_a_sweep_runs_changes_no_trial(tmp_path):
    source = """
        import sweeps
        LOG = open("log", "a")

        @sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=1)
        def train(trial):
            from parts import VALUE
            open("parts.py", "w").write("VALUE = 222")
            LOG.write("x")
            trial.report(loss=VALUE)
    """
    write_task(tmp_path, "VALUE = 1", "parts.py")
    summary = run_cli_json(write_task(tmp_path, source), *OPTIONS, "--trials", 2)
    assert [trial["best_value"] for trial in summary["trials"]] == [1, 1] and Path("log").read_text() == "xx"


def test_fork_server_killed_during_import_is_restarted(tmp_path):
    kill_once = "import os\nif os.environ.get('OMP_NUM_THREADS') == '1' and not os.path.exists('died'):\n"
    task = write_task(tmp_path, kill_once + "    open('died', 'w').close(), os.kill(os.getpid(), 9)\n" + COUNTER_TASK)
    check_counter_sweep(run_cli_json(task, *OPTIONS, env={"OMP_NUM_THREADS": None}), 6)
    assert Path("died").exists()
