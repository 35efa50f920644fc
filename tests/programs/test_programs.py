"""Unchanged programs, swept by the real command."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import (
    LOCAL,
    ROOT,
    filter_running,
    needs_model,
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

SCRIPT = """
import argparse, os, sys, time, wandb
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
parser.add_argument("--epochs", type=int, default=9)
args, _ = parser.parse_known_args()
assert __name__ == "__main__" and sys.path[0] == os.getcwd()
run = wandb.init(mode="online", config={"x": -1, "own": "value", "net": {"depth": 2}}, tags=["mine"])
run.config.update({"x": -2})
assert (wandb.config.x, wandb.config["net"]) == (args.x, {"depth": 2, "width": 4})
try:
    for epoch in range(1, args.epochs + 1):
        time.sleep(float(os.environ.get("EPOCH_SECONDS", 0)))
        with open("model.txt", "w") as file:
            file.write(f"{args.x} {epoch}")
        with open(".trained", "a") as file:
            print(args.x, epoch, os.getpid(), file=file)
        wandb.log({"batch": epoch, "picture": wandb.Histogram([1, 2, 3])})
        wandb.log({"val": {"loss": args.x + 1 / epoch}, "epoch": epoch})
        assert open("model.txt").read() == f"{args.x} {epoch}"
    run.summary["test"] = 7
    open(os.path.join(run.dir, "note"), "w").close()
finally:
    with open(".ended", "a") as file:
        print(args.x, file=file)
"""
FILE = """
program: train.py
method: random
shared: [.trained, .ended]
metric: {name: val.loss, goal: minimize}
parameters:
  x: {min: 0.0, max: 1.0}
  net:
    parameters:
      width: {value: 4}
"""


@pytest.fixture
def project(tmp_path):
    write_task(tmp_path, SCRIPT, "train.py")
    return write_task(tmp_path, FILE, "sweep.yaml")


def check_program(summary, trials):
    assert (summary["state"], len(summary["trials"]), summary["rungs"]) == ("finished", trials, [1, 3, 9])
    for trial in summary["trials"]:
        x = trial["params"]["x"]
        assert [entry["val.loss"] for entry in trial["history"]] == [
            x + 1 / (n + 1) for n in range(len(trial["history"]))
        ]
    best = min(summary["trials"], key=lambda trial: trial["params"]["x"])
    assert (summary["best"]["trial"], best["state"], best["results"]) == (best["number"], "complete", {"test": 7})
    assert Path(summary["dir"], "best/files/model.txt").read_text() == f"{best['params']['x']} 9"


@pytest.mark.parametrize(
    "command", ["", 'command: [sh, -c, \'PYTHONPATH=. python train.py "$@"\', sh, "${args}"]'], ids=["forked", "shell"]
)
def test_a_script_is_paused_and_promoted_and_keeps_its_own_files(project, command):
    project.write_text(FILE + command)
    result = run_cli(project, "--trials", 8, "--seed", 1, "--out", "out", "--json", *LOCAL)
    check_program(summary := json.loads(result.stdout), 8)
    lines = [line.split() for line in Path(".trained").read_text().splitlines()]
    assert len(lines) == summary["epochs_run"] < 50 and len({pid for *_, pid in lines}) == 8
    assert len(Path(".ended").read_text().split()) == 8
    assert not filter_running(psutil.Process(int(pid)) for *_, pid in lines if psutil.pid_exists(int(pid)))
    assert not Path("model.txt").exists()
    assert "9 reports match" in run_cli("debug", "out", "--trial", summary["best"]["trial"]).stderr


def test_a_shell_scripts_output_gives_the_metric_and_its_length_may_be_searched(tmp_path):
    script = 'for n in $(seq "$2"); do printf "\\r9%%\\rloss=%s\\n" $((100 - n)); sleep 0.03; done'
    script += '; echo "$4" > "$5/own"; echo x > shared'
    write_task(tmp_path, script, "run.sh")
    file = """
        command: [sh, run.sh, "${args_no_equals}", "${trial_dir}"]
        method: grid
        metric: {name: loss, pattern: 'loss=(\\d+)'}
        parameters:
          epochs: {values: [2, 12, 30]}
          text: {value: "$(touch hacked); 'a'"}
    """
    summary = run_cli_json(write_task(tmp_path, file, "sweep.yaml"), "--no-early-stop", "--out", "out", *LOCAL)
    assert [len(trial["history"]) for trial in summary["trials"]] == [2, 12, 30]
    assert Path("out/best/files/shared").read_text() == "x\n" and not Path("shared").exists()
    subprocess.run(["out/best/command.sh"], check=True, capture_output=True)
    assert Path("own").read_text() == Path("out/best/files/own").read_text() == "$(touch hacked); 'a'\n"
    assert not Path("hacked").exists()


def test_a_metric_that_never_comes_is_one_error_that_lists_what_did(project):
    project.write_text(FILE.replace("val.loss", "val_loss"))
    error = run_cli(project, *LOCAL, status=2).stderr
    assert (
        error.count("It logged batch, val.loss, epoch, test. Did you mean 'val.loss'?") == 1
        and "Traceback" not in error
    )


def test_a_script_that_fails_stops_the_sweep_and_debug_mode_has_its_breakpoints(project, tmp_path):
    write_task(tmp_path, "import os\nnumber = 41\nif 'LOOK' in os.environ: breakpoint()\n1 / 0\n", "train.py")
    error = run_cli(project, *LOCAL, status=1).stderr
    assert error.count("Traceback") == 1 and f'"{tmp_path}/train.py", line 4' in error and "launch.py" not in error
    result = wait_for_exit(
        start_cli("debug", project, stdin=subprocess.PIPE, env={"LOOK": 1}), 1, input="p number + 1\nc\n"
    )
    assert "42" in result.stdout and "ZeroDivisionError" in result.stderr


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_each_script_joins_its_trials_one_run(project):
    with WandbServer() as server:
        process = start_cli(project, "--trials", 6, "--out", "out", env=server.env | {"EPOCH_SECONDS": 0.3})
        wait_until(lambda: len(read_events("out", "leg")) > 4)
        process.send_signal(signal.SIGKILL)
        wait_for_exit(process, -9)
        check_program(summary := run_cli_json("resume", "out", env=server.env), 6)
    assert len(server.runs) == 6
    run = next(run for run in server.runs.values() if "best" in run["tags"])
    assert (
        "mine" in run["tags"] and run["summary"]["test"] == 7 and json.loads(run["config"])["own"]["value"] == "value"
    )
    rows = list(run["history"].values()) if isinstance(run["history"], dict) else run["history"]
    assert [row["batch"] for row in rows if "batch" in row] == list(range(1, 10))
    assert rows[0]["picture"]["_type"] == "histogram" and summary["unit"] == "report"


@pytest.mark.slow
def test_torchruns_ranks_report_once_and_pause_together(project):
    project.write_text(
        FILE + 'command: [torchrun, --standalone, --local-addr=127.0.0.1, --nproc-per-node=2, "${program}", "${args}"]'
    )
    Path("train.py").write_text(SCRIPT.replace("        assert open(", "        0 and ("))
    summary = run_cli_json(project, "--trials", 3, "--cpus", 1, "--seed", 1, *LOCAL, env={"EPOCH_SECONDS": 0.2})
    check_program(summary, 3)
    assert len(Path(".trained").read_text().splitlines()) <= 2 * summary["epochs_run"] + 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    [
        "argparse",
        "hydra",
        "lightning",
        pytest.param("trainer", marks=needs_model("sentence-transformers/all-MiniLM-L6-v2")),
    ],
)
def test_each_examples_best_trial_repeats_outside_the_sweep(example):
    shutil.copytree(ROOT / "examples" / example, ".", dirs_exist_ok=True)
    summary = run_cli_json("sweep.yaml", "--trials", 4, "--seed", 0, "--out", "out", *LOCAL)
    assert "pruned" in {trial["state"] for trial in summary["trials"]}
    env = os.environ | {
        "WANDB_MODE": "offline",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    output = subprocess.run(["out/best/command.sh"], env=env, check=True, capture_output=True, text=True).stdout
    assert min(map(float, re.findall(r"^val_loss (\S+)", output, re.MULTILINE))) == pytest.approx(
        summary["best"]["value"], rel=1e-5
    )
    assert sweeps.show("out").unit == "report"


def test_trials_that_write_the_same_paths_read_back_their_own(tmp_path, output_directory):
    script = """
        import os, shutil, sys, torch
        from safetensors import safe_open
        from safetensors.torch import save_file
        from installed import X

        if __name__ == "__main__":
            def count():
                text = open("count").read() if os.path.exists("count") else ""
                open("count", "w").write(text + "x")

            count()
            shutil.rmtree("runs", ignore_errors=True)
            own = torch.tensor([X])
            torch.save(own, f="a.pt")
            os.makedirs("partial", exist_ok=True)
            save_file({"w": own}, "partial/w.safetensors")
            shutil.rmtree("final", ignore_errors=True)
            os.rename("partial", "final")
            print("loss", X)
            assert os.path.isfile("final/w.safetensors")
            assert torch.load("a.pt", mmap=True) == safe_open("final/w.safetensors", "pt").get_tensor("w") == own
            shutil.rmtree("final")
            count()
            print("loss", X / 2)
    """
    write_task(tmp_path, script, "train.py")
    write_task(tmp_path, "import sys\nX = float(sys.argv[1].partition('=')[2])", "src/installed.py")
    file = """
        program: train.py
        method: grid
        metric: {pattern: 'loss ([0-9.]+)'}
        early_terminate: {type: hyperband, min_iter: 1, max_iter: 2}
        parameters: {x: {values: [1, 3, 4]}}
    """
    options = ("--cpus", 1, "--out", output_directory, "--json", *LOCAL)
    result = run_cli(write_task(tmp_path, file, "sweep.yaml"), *options, env={"PYTHONPATH": "src"})
    assert [(t["state"], t["best_value"]) for t in json.loads(result.stdout)["trials"]] == [
        ("complete", 0.5),
        ("pruned", 3),
        ("pruned", 4),
    ]
    assert Path(output_directory, "best/files/count").read_text() == "xx"
    assert Path(output_directory, "best/files/a.pt").is_file()
    assert not Path("count").exists() and not Path("a.pt").exists()


def test_a_printed_nan_ends_the_trial_though_the_pattern_asks_for_digits(tmp_path):
    file = (
        "{command: [printf, 'loss 1\\nloss nan\\n'], metric: {pattern: 'loss ([0-9.]+)'}, parameters: {x: {value: 1}}}"
    )
    assert "1 diverged" in run_cli(write_task(tmp_path, file, "sweep.yaml"), *LOCAL, status=1).stderr
