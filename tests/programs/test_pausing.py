"""Real programs and tasks whose results a pause would change."""

import socket
import textwrap

import pytest
from support import LOCAL, read_events, run_cli, write_task

from sweeps.storage.sweep_directory import SweepDirectory

pytestmark = pytest.mark.slow

SWEEP_FILE = """
program: train.py
method: grid
metric: {name: loss, goal: minimize, pattern: 'loss (\\S+)'}
early_terminate: {type: hyperband, min_iter: 1, max_iter: 3}
parameters:
  x: {values: [0.1, 0.4, 0.3]}
"""
PREAMBLE = 'import sys, time\nx = float(sys.argv[1].split("=")[1])\n'
LOOP = "for epoch in (1, 2, 3):\n    print('loss', x + 1 / epoch)\n"


def check_sweep(tmp_path, arguments, expected_mode, worker_count=1):
    """Run a sweep, and return its best trial, which must be complete and have the lowest x."""
    directory = tmp_path / "out"
    result = run_cli(*arguments, *LOCAL, "--cpus", worker_count, "--out", directory, cwd=tmp_path)
    study = SweepDirectory(directory).study
    assert [event["mode"] for event in read_events(directory, "mode")] == [expected_mode]
    assert result.stderr.count("continues or stops") == 1
    assert {trial.state for trial in study.trials} == {"complete", "paused"}
    best = study.rank_trials()[0]
    assert (best.params["x"], best.state) == (0.1, "complete")
    return best


def check_program(tmp_path, source, expected_mode, worker_count=1, extra_keys=""):
    write_task(tmp_path, PREAMBLE + textwrap.dedent(source), "train.py")
    write_task(tmp_path, SWEEP_FILE + extra_keys, "sweep.yaml")
    return check_sweep(tmp_path, ["sweep.yaml"], expected_mode, worker_count)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_trials_with_a_fixed_port_run_one_at_a_time(tmp_path, worker_count):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    source = f"import socket\nserver = socket.create_server(('127.0.0.1', {port}))\n{LOOP}"
    assert len(check_program(tmp_path, source, "serial", worker_count).history) == 3


@pytest.mark.parametrize(
    "statement",
    [
        "fcntl.flock(file := open(path, 'a'), fcntl.LOCK_EX)",
        "fcntl.lockf(file := open(path, 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
        "(lock := filelock.FileLock(path)).acquire()",
    ],
)
def test_trials_with_an_exclusive_lock_run_one_at_a_time(tmp_path, tmp_path_factory, statement):
    path = tmp_path_factory.mktemp("locks") / "device.lock"
    source = f"import fcntl, filelock\npath = {str(path)!r}\n{statement}\n{LOOP}"
    assert len(check_program(tmp_path, source, "serial").history) == 3


def test_a_pause_does_not_consume_a_tasks_time_limit(tmp_path):
    source = """
        import time
        import sweeps

        @sweeps.task(space={"x": sweeps.Choice([0.1, 0.4, 0.3])}, epochs=3, metric="loss", goal="minimize")
        def train(trial):
            start_time = time.time()
            for epoch in trial.epochs():
                if epoch > 1 and time.time() - start_time > 2:
                    break
                time.sleep(0 if trial.params["x"] == 0.1 else 2.1)
                trial.report(loss=trial.params["x"] + 1 / epoch)
    """
    write_task(tmp_path, source)
    write_task(tmp_path, "method: grid\nparameters:\n  x: {values: [0.1, 0.4, 0.3]}\n", "space.yaml")
    assert len(check_sweep(tmp_path, ["task.py", "--space", "space.yaml"], "stopping").history) == 3


def test_a_pause_does_not_time_out_a_collective(tmp_path):
    source = """
        import datetime
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        for epoch in (1, 2, 3):
            if dist.get_rank() == 0:
                time.sleep(0.2)
                print("loss", x + 1 / epoch)
            dist.barrier(group)
        dist.destroy_process_group()
    """
    command = "command: [torchrun, --nproc-per-node=2, '${program}', '${args}']\n"
    assert len(check_program(tmp_path, source, "stopping", extra_keys=command).history) == 3
