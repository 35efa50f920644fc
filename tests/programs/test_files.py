"""Each trial's working directory, with real programs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from clusters import Network, can_create_namespaces
from support import LOCAL, read_events, run_cli, run_cli_json, start_cli, wait_for_exit, wait_until, write_task

from sweeps.programs.files.snapshot import MAX_COPIED_FILE_BYTES

SWEEP_FILE = """
program: train.py
method: grid
metric: {name: loss, goal: minimize, pattern: '^loss (\\S+)'}
early_terminate: {type: hyperband, min_iter: 1, max_iter: 3}
parameters:
  x: {values: [4, 1, 2]}
"""
HEADER = "import os, sys, time\nfrom pathlib import Path\nx = float(sys.argv[1].partition('=')[2])\n"
RESUMING_SCRIPT = """
checkpoint = Path({path!r})
checkpoint.parent.mkdir(exist_ok=True)
loss = float(checkpoint.read_text()) if checkpoint.exists() else 0
for epoch in range(3):
    time.sleep(float(os.environ.get("EPOCH_SECONDS", 0)))
    loss = x if epoch == 0 and not loss else loss / 2
    checkpoint.write_text(str(loss))
    print("loss", loss)
"""


def write_project(script, extra_lines="", directory="."):
    write_task(directory, HEADER + script, "train.py")
    return write_task(directory, SWEEP_FILE + extra_lines, "sweep.yaml")


def assert_halving_losses(summary):
    """Each trial starts at its `x`, as a plain run in an untouched project does."""
    for trial in summary["trials"]:
        losses = [report["loss"] for report in trial["history"]]
        assert losses == [trial["params"]["x"] / 2**epoch for epoch in range(3 if trial["state"] == "complete" else 1)]
    assert summary["best"]["value"] == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("path", [".state/last", "cache/last"])
def test_a_resuming_script_starts_clean_under_every_command(path):
    file = write_project(RESUMING_SCRIPT.format(path=path))
    process = start_cli(file, "--out", "out", *LOCAL, env={"EPOCH_SECONDS": 0.3})
    wait_until(lambda: any(event["epochs"] for event in read_events("out", "progress")))
    process.send_signal(signal.SIGKILL)
    wait_for_exit(process, -signal.SIGKILL)
    assert_halving_losses(run_cli_json("resume", "out"))
    assert Path("out/best/files", path).read_text() == "0.25"
    assert "3 reports match" in run_cli("debug", "out", "--trial", run_cli_json("show", "out")["best"]["trial"]).stderr
    assert_halving_losses(run_cli_json("debug", file, "--set", "x=1"))
    assert sorted(entry.name for entry in Path().iterdir()) == ["out", "runs", "sweep.yaml", "train.py"]
    if path.startswith("."):
        subprocess.run(["out/best/command.sh"], check=True)  # leaves its checkpoint in the project
    assert_halving_losses(run_cli_json("retrain", "out"))
    assert run_cli_json("confirm", "out", "--top", 1, "--seeds", 2)["confirmed"][0]["values"] == [0.25, 0.25]


def test_trials_that_resume_from_an_absolute_path_stop_the_sweep(tmp_path):
    file = write_project(RESUMING_SCRIPT.format(path=str(tmp_path / "scratch/last")), directory="project")
    error = run_cli(file, "--cpus", 1, "--out", "out", *LOCAL, status=2).stderr
    assert str(tmp_path / "scratch/last") in error and "Traceback" not in error and not Path("out/best").exists()
    write_project(RESUMING_SCRIPT.format(path="last"), directory="project")
    assert_halving_losses(run_cli_json("resume", "out"))


def test_a_first_download_happens_once_and_is_never_read_half_written(output_directory):
    script = """
if not (path := Path("data/rows")).exists():
    with open("downloads", "a") as log:
        print(x, file=log)
    path.parent.mkdir(exist_ok=True)
    with path.open("w", buffering=1) as file:
        for _ in range(20):
            print(1, file=file)
            time.sleep(0.05)
for epoch in range(3):
    print("loss", x / 2**epoch + 20 - len(path.read_text().split()))
"""
    file = write_project(script, "shared: [downloads]")
    assert_halving_losses(run_cli_json(file, "--out", output_directory, *LOCAL))
    assert len(Path("downloads").read_text().split()) == 1 and Path("data/rows").read_text() == "1\n" * 20


@pytest.mark.slow
@pytest.mark.skipif(not can_create_namespaces(), reason="needs root, unshare, nsenter and ip for namespaces")
def test_a_node_without_the_project_downloads_once_and_isolates_its_trials(tmp_path):
    download = """
if not (path := Path("../data/rows")).exists():
    time.sleep(1)
    path.parent.mkdir()
    path.write_text(str(x))
Path("downloaded_by").write_text(path.read_text())
"""
    write_project(download + RESUMING_SCRIPT.format(path="cache/last"))
    with Network(tmp_path) as network:
        head, _ = network.add_node(cpu_count=0), network.add_node(cpu_count=2)
        options = ("--out", "out", "--address", network.address, "--wandb", "off", "--keep", 3)
        summary = run_cli_json("sweep.yaml", *options, env=network.env, prefix=head.get_command_prefix(tmp_path))
    assert_halving_losses(summary)
    contents = [path.read_text() for path in Path("out/checkpoints").glob("*/files/downloaded_by")]
    assert len(contents) == 3 and len(set(contents)) == 1
    assert Path("out/best/files/cache/last").read_text() == "0.25"


def test_a_shell_changes_no_file_of_the_user():
    script = """
        echo " $2" >> model.bin && loss=$(wc -w < model.bin) && echo "$2" > images/0
        rm -rf data/* && mv output archive && mkdir output && echo "loss $((loss * $2))"
    """
    write_task(".", script, "run.sh")
    files = {"model.bin": "1" * (MAX_COPIED_FILE_BYTES + 1), "output/model.pt": "weights", "data/a/rows": "1"}
    files |= {f"{directory}/{index}": "" for index in range(1001) for directory in ("images", "data/b")}
    for name, text in files.items():
        write_task(".", text, name)
    file = write_project("", 'command: [sh, run.sh, "${args_no_equals}"]')
    summary = run_cli_json(file, "--out", "out", *LOCAL)
    assert [trial["best_value"] for trial in summary["trials"]] == [2 * t["params"]["x"] for t in summary["trials"]]
    assert {name: Path(name).read_text() for name in files} == files
    assert Path("out/best/files/archive/model.pt").read_text() == "weights"


def test_python_writes_are_isolated_where_the_kernel_offers_no_listener(tmp_path):
    """The kernel allows one listener for a process, so an outer one makes ours unavailable."""
    wrapper = """
        import os, select, subprocess, sys
        from sweeps.programs.files.observer import AccessObserver

        observer = AccessObserver("socket", lambda path, operation: True)
        process = subprocess.Popen(sys.argv[1:], preexec_fn=observer.prepare_child, cwd="project")
        observer.start()
        sys.exit(process.wait())
    """
    write_project(RESUMING_SCRIPT.format(path="last"), directory="project")
    original = write_task("project", text := "0".ljust(MAX_COPIED_FILE_BYTES + 1), "last")
    prefix = [sys.executable, write_task(".", wrapper, "wrapper.py")]
    assert_halving_losses(run_cli_json("sweep.yaml", *LOCAL, prefix=prefix))
    assert original.read_text() == text


@pytest.mark.parametrize("command", ["", 'command: [env/bin/python, train.py, "${args}"]'], ids=["forked", "own venv"])
def test_a_project_with_an_editable_package_an_environment_and_git(tmp_path, command):
    script = """
import subprocess, package, mapped
assert subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True) == os.environ["COMMIT"]
for module in (package, mapped):
    Path(module.__file__).with_name("state").write_text(str(x))
for epoch in range(3):
    print("loss", max(float(Path(m.__file__).with_name("state").read_text()) for m in (package, mapped)) / 2**epoch)
"""
    finder = f"""
        import importlib.util, sys

        class Finder:
            def find_spec(name, path=None, target=None):
                if name == "mapped":
                    return importlib.util.spec_from_file_location(name, {str(tmp_path / "lib/other/__init__.py")!r})

        sys.meta_path.append(Finder)
    """
    file = write_project(script, command)
    write_task(".", "", "src/package/__init__.py")
    write_task(".", "", "lib/other/__init__.py")
    write_task(".", finder, "hooks/sitecustomize.py")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    write_task(next(Path("env").glob("lib/*/site-packages")), str(tmp_path / "src"), "editable.pth")
    git = "git init -q && git add src train.py && git -c user.name=a -c user.email=a@example.org commit -qm first"
    commit = subprocess.check_output(f"{git} && git describe --always", shell=True, text=True)
    index = Path(".git/index").read_bytes()
    python_path = str(tmp_path / "hooks") + ("" if command else f":{tmp_path / 'src'}")
    assert_halving_losses(run_cli_json(file, *LOCAL, env={"COMMIT": commit, "PYTHONPATH": python_path}))
    assert not list(Path().glob("[sl]*/*/state")) and Path(".git/index").read_bytes() == index


@pytest.mark.parametrize("command", ["", 'command: [sh, -c, \'python train.py "$0"\', "${args}"]'], ids=["fork", "sh"])
def test_the_command_script_reproduces_a_script_that_sets_no_seed(command):
    script = """
import random, numpy, torch
noise = random.random() + numpy.random.rand() + numpy.random.default_rng().random() + torch.rand(1).item()
Path("model.txt").write_text(os.environ.get("NOTE", "swept"))
print("loss", x + noise + hash("text") % 1000 / 1000)
"""
    summary = run_cli_json(write_project(script, command), "--out", "out", *LOCAL)
    assert len({trial["best_value"] - trial["params"]["x"] for trial in summary["trials"]}) == 3
    output = subprocess.check_output(["out/best/command.sh"], env=os.environ | {"NOTE": "plain"}, text=True)
    assert float(output.split()[-1]) == summary["best"]["value"]
    assert (Path("model.txt").read_text(), Path("out/best/files/model.txt").read_text()) == ("plain", "swept")
    assert json.loads(Path("out/best/config.json").read_text()) == summary["best"]["params"]
