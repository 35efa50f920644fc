"""DataLoader and Pool workers that a trial starts."""

import contextlib
import json
import multiprocessing
import multiprocessing.spawn
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import LOCAL, run_cli, run_cli_json, write_task

import sweeps
from sweeps.tasks.task_workers import WorkerSetup, configure_workers

# Each import of the file is logged, and each epoch waits for an edit. A worker that reads it returns a wrong sum.
DEFINITIONS = """
import collections, concurrent.futures, multiprocessing, os, pathlib, random, time
import numpy as np
with open(os.environ["IMPORT_LOG"], "a") as log:
    print(multiprocessing.current_process().name, file=log)
Sample = collections.namedtuple("Sample", "value noise")
OFFSET = 1

def get_sample(index):
    return Sample(index + OFFSET, random.random() + np.random.rand())

def run_epoch():
    (request := pathlib.Path(os.environ["EDIT_REQUEST"])).touch()
    while request.exists():
        time.sleep(0.01)
    with multiprocessing.Pool(1) as pool:
        samples = pool.map(get_sample, range(2))
    with concurrent.futures.ProcessPoolExecutor(1) as executor:
        samples += executor.map(get_sample, range(2))
    assert {type(sample) for sample in samples} == {Sample}
    assert [sample.value for sample in samples] == [1, 2, 1, 2]
    assert len({sample.noise for sample in samples}) == 4
    return sum(sample.noise for sample in samples)

def select_start_method():
    if start_method := os.environ["START_METHOD"]:
        multiprocessing.set_start_method(start_method)
"""
TASK = f"""{DEFINITIONS}
import sweeps

class Rows:
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return Sample(index + OFFSET, random.random())

@sweeps.task(space={{"x": sweeps.Float(0, 1)}}, metric="loss", goal="minimize", epochs=2, data=lambda: Rows())
def train(trial):
    from torch.utils.data import DataLoader
    select_start_method()
    for _ in trial.epochs():
        loss = run_epoch()
        if not os.environ["START_METHOD"]:
            values, noise = next(iter(DataLoader(trial.data, batch_size=2, num_workers=1)))
            assert values.tolist() == [1, 2]
            loss += noise.sum()
        with multiprocessing.Pool(1) as pool:
            assert pool.apply(len, [trial.data]) == 2
        trial.report(loss=loss)

if __name__ == "__main__":
    import json
    summary = sweeps.run(train, trials=1, executor="local", wandb="off", out="out")
    print(json.dumps([trial.state for trial in summary.trials]))
"""
SCRIPT = f"""{DEFINITIONS}
if __name__ == "__main__":
    select_start_method()
    for _ in range(2):
        print("loss", run_epoch())
"""
SWEEP_FILE = """
command: {command}
metric: {{name: loss, goal: minimize, pattern: 'loss (\\S+)'}}
parameters: {{x: {{min: 0.0, max: 1.0}}}}
"""
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
START_METHODS = ["", "spawn", "forkserver"]


@pytest.fixture(autouse=True)
def edit_on_request(tmp_path, tmp_path_factory, monkeypatch):
    """Change EDITED_FILE from outside the trial, as a user would, whenever the file EDIT_REQUEST appears."""
    request = tmp_path_factory.mktemp("editor") / "request"
    monkeypatch.setenv("IMPORT_LOG", str(tmp_path / "imports.log"))
    monkeypatch.setenv("EDITED_FILE", str(tmp_path / "task.py"))
    monkeypatch.setenv("EDIT_REQUEST", str(request))
    monkeypatch.setenv("START_METHOD", "")
    stop_event = threading.Event()

    def serve_requests():
        while not stop_event.wait(0.01):
            if request.exists():
                source = Path(os.environ["EDITED_FILE"])
                source.write_text(source.read_text().replace("OFFSET = 1", "OFFSET = 9"))
                request.unlink()

    (thread := threading.Thread(target=serve_requests)).start()
    yield
    stop_event.set()
    thread.join()


def count_imports():
    return len(Path(os.environ["IMPORT_LOG"]).read_text().splitlines())


def assert_sweep_repeats(target, source, *options):
    """Return the number of imports during the sweep."""
    write_task(".", source)
    summary = run_cli_json(target, "--trials", 1, "--out", "out", *LOCAL, *options)
    assert [trial["state"] for trial in summary["trials"]] == ["complete"]
    import_count = count_imports()
    write_task(".", source)
    os.environ["EDITED_FILE"] = os.devnull
    result = run_cli("debug", "out", "--trial", 0)
    assert "match the sweep's, digit for digit" in result.stdout + result.stderr
    return import_count


@pytest.mark.slow
@pytest.mark.parametrize("start_method", START_METHODS)
def test_task_file_workers_ignore_edits_and_repeat_under_debug(start_method, monkeypatch):
    monkeypatch.setenv("START_METHOD", start_method)
    worker_import_count = {"": 0, "spawn": 6, "forkserver": 1}[start_method]
    assert assert_sweep_repeats("task.py", TASK) == 2 + worker_import_count  # The driver and the fork server.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "start_method"), [("script", ""), ("notebook", ""), ("script", "spawn"), ("notebook", "forkserver")]
)
def test_workers_find_definitions_from_main(launcher, start_method, monkeypatch):
    monkeypatch.setenv("START_METHOD", start_method)
    write_task(".", TASK)
    arguments = ["task.py"] if launcher == "script" else ["-c", TASK]
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == ["complete"]
    assert count_imports() == 1


@pytest.mark.slow
def test_every_rank_starts_workers_with_distinct_seeds(monkeypatch):
    monkeypatch.setenv("EDITED_FILE", os.devnull)
    record_loss = 'pathlib.Path("rank" + os.environ["RANK"]).write_text(str(loss := run_epoch()))'
    write_task(".", TASK.replace("loss = run_epoch()", record_loss))
    summary = run_cli_json("task.py", "--trials", 1, "--ranks", 2, *LOCAL)
    assert [trial["state"] for trial in summary["trials"]] == ["complete"]
    assert Path("rank0").read_text() != Path("rank1").read_text()
    assert count_imports() == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "start_method", "expected_import_count"),
    [
        ("python task.py", "", 1),
        ("python task.py", "forkserver", 2),
        ("python -m task", "spawn", 5),
        ("python -B task.py", "", 1),  # The option selects the exec launch.
    ],
)
def test_program_workers_ignore_edits_and_repeat_under_debug(command, start_method, expected_import_count, monkeypatch):
    monkeypatch.setenv("START_METHOD", start_method)
    Path("sweep.yaml").write_text(SWEEP_FILE.format(command=command.split()))
    import_count = assert_sweep_repeats("sweep.yaml", SCRIPT)
    if start_method != "forkserver" or sys.version_info >= (3, 14):  # Earlier versions do not preload the script.
        assert import_count == expected_import_count


@pytest.mark.parametrize("selected_on_import", [False, True])
def test_debug_restores_the_callers_multiprocessing_state(selected_on_import, monkeypatch):
    def get_state():
        return (
            multiprocessing.get_start_method(allow_none=True),
            multiprocessing.get_all_start_methods()[0],
            multiprocessing.process.BaseProcess.start,
            multiprocessing.spawn.get_preparation_data,
            multiprocessing.util.spawnv_passfds,
            sys.modules["__main__"],
            [child.pid for child in psutil.Process().children() if "forkserver" in str(child.cmdline())],
        )

    monkeypatch.setenv("START_METHOD", "forkserver")
    source = TASK.replace("    select_start_method()\n", "") + "select_start_method()" if selected_on_import else TASK
    expected_state = get_state()
    monkeypatch.setenv("EDITED_FILE", os.devnull)
    # With a dot in its stem, no worker can import the file by name.
    summary = sweeps.debug(write_task(".", source, "task.v2.py"))
    assert [trial.state for trial in summary.trials] == ["complete"]
    assert count_imports() == 2
    assert get_state() == expected_state


@pytest.mark.parametrize(("ending", "is_joined"), [("trial.report(loss=1)", True), ("raise ValueError", False)])
def test_trial_joins_its_workers_only_if_it_completes(ending, is_joined):
    source = f"""
        import multiprocessing, pathlib, time
        import sweeps

        def write_marker():
            time.sleep({0.5 if is_joined else 60})
            pathlib.Path("marker").touch()

        @sweeps.task(space={{"x": sweeps.Float(0, 1)}}, metric="loss", goal="minimize", epochs=1)
        def train(trial):
            multiprocessing.Process(target=write_marker).start()
            {ending}
        """
    run_cli(write_task(".", source), "--trials", 1, *LOCAL, status=0 if is_joined else 1)
    assert Path("marker").exists() == is_joined


def draw_in_worker():
    def send_draws():
        sender.send((random.random(), np.random.rand(), torch.rand(()).item()))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    (process := multiprocessing.Process(target=send_draws)).start()
    process.join()
    assert process.exitcode == 0
    return receiver.recv()


def test_worker_seeds_are_distinct_and_depend_only_on_checkpointed_state():
    with configure_workers(WorkerSetup()):
        draw_in_worker()
        torch.rand(())
        torch_state = torch.get_rng_state()
        expected_draws = [draw_in_worker(), draw_in_worker()]
    assert len({*expected_draws[0], *expected_draws[1]}) == 6
    assert torch.equal(torch.get_rng_state(), torch_state)
    with configure_workers(WorkerSetup()):
        assert [draw_in_worker(), draw_in_worker()] == expected_draws


def test_forked_worker_can_use_openmp_after_its_parent():
    def run_parallel_kernel():
        assert torch.ones(2**20).add_(1).sum() == 2**21

    with configure_workers(WorkerSetup()), contextlib.ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(2)
        run_parallel_kernel()
        (process := multiprocessing.Process(target=run_parallel_kernel)).start()
        cleanup.callback(process.kill)
        process.join(timeout=30)
        assert process.exitcode == 0
        run_parallel_kernel()
        assert torch.get_num_threads() == 2
