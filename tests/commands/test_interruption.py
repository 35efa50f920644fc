import fcntl
import os
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest
import safetensors.torch
from soak import run_soak
from support import (
    COUNTER_TASK,
    LOCAL,
    check_counter_sweep,
    count_recorded_epochs,
    filter_running,
    list_descendants,
    make_faulty_task,
    read_epoch_log,
    read_events,
    run_cli,
    run_cli_json,
    start_cli,
    wait_for_exit,
    wait_until,
    write_task,
)

import sweeps


@pytest.mark.slow
def test_each_signal_loses_only_the_running_epochs(counter_task, tmp_path):
    env = {"EPOCH_SECONDS": 0.9, "EPOCH_LOG": tmp_path / "log"}
    directory = Path("my night")
    command = (counter_task, "--trials", 9, "--out", directory)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        target_count = count_recorded_epochs(directory) + 3
        previously_lost_count = len(read_epoch_log("log")) - count_recorded_epochs(directory)
        process = start_cli(*command, env=env)
        wait_until(lambda count=target_count: count_recorded_epochs(directory) >= count)
        assert sweeps.show(directory).state == "running"
        children = list_descendants(process)
        if signal_number == signal.SIGKILL:  # only the driver, whose descendants must then exit on their own
            os.kill(process.pid, signal_number)
        else:  # a terminal signals the process group
            os.killpg(process.pid, signal_number)
        result = wait_for_exit(process, status=-9 if signal_number == signal.SIGKILL else 130, timeout=15)
        if signal_number != signal.SIGKILL:
            assert "sweep resume 'my night'" in result.stderr and "Traceback" not in result.stderr
            assert not filter_running(children)
        wait_until(lambda children=children: not filter_running(children), 10)
        assert sweeps.show(directory).state == "interrupted"
        # Each worker loses its running epoch, and one more may have been reported but not yet recorded.
        assert len(read_epoch_log("log")) - count_recorded_epochs(directory) - previously_lost_count <= 3
        command = ("resume", directory)

    with (directory / "journal.jsonl").open("a") as journal:
        journal.write('{"event":"progress","t":99,"tri')
    new_parent = tmp_path / "other"
    new_parent.mkdir()
    directory.rename(new_parent / "moved")
    check_counter_sweep(run_cli_json("resume", "moved", "--cpus", 1, cwd=new_parent), 9)
    progress = read_events(new_parent / "moved", "progress")
    record_counts = Counter((event["trial"], epoch["epoch"]) for event in progress for epoch in event["epochs"])
    assert set(record_counts.values()) == {1}
    assert len(list(new_parent.glob("moved/wandb/offline-run-*"))) == 9


@pytest.mark.slow
def test_a_sweep_finishes_correctly_after_random_kills(tmp_path):
    kill_counts = run_soak(tmp_path, kill_count=6, seed=0)  # asserts the invariants of each finished sweep
    assert kill_counts.total() == 6


def test_an_interruption_at_start_up_leaves_no_process_or_directory(counter_task):
    counter_task.write_text("import pathlib, time\npathlib.Path('importing').touch()\ntime.sleep(60)")
    process = start_cli(counter_task, "--trials", 2)
    wait_until(Path("importing").exists)
    children = list_descendants(process)
    process.send_signal(signal.SIGTERM)
    assert f"To start again: sweep {counter_task} --trials 2" in wait_for_exit(process, 130, timeout=15).stderr
    assert children and not filter_running(children) and not Path("runs").exists()


@pytest.mark.slow
def test_resume_completes_an_export_that_was_killed(tmp_path):
    model_source = (
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, inputs):\n"
        "        if os.environ.get('KILL_IN_EXPORT') and os.path.exists('out/.best.partial'): os.kill(os.getpid(), 9)\n"
        "        return super().forward(inputs)\n"
        "MODEL = Net(1, 1)\n"
    )
    source = "import torch\n" + make_faulty_task("MODEL(torch.ones(2, 1))")
    source = source.replace("def inject_fault", f"{model_source}def inject_fault")
    source = source.replace("trial.epochs(counter=counter)", "trial.epochs(counter=counter, model=MODEL)")
    run_cli(write_task(tmp_path, source), "--trials", 3, "--out", "out", *LOCAL, env={"KILL_IN_EXPORT": 1}, status=-9)
    assert not Path("out/best").exists()
    check_counter_sweep(run_cli_json("resume", "out", env={"EPOCH_LOG": "log"}), 3)
    assert read_epoch_log("log") == [] and not list(Path("out").glob(".*"))


def test_resume_changes_a_finished_sweep_only_with_more_trials(counter_task):
    first = run_cli_json(counter_task, "--trials", 2, "--out", "out", "--keep", 1, "--cpus", 1, "--seed", 5, *LOCAL)
    journal = Path("out/journal.jsonl").read_bytes()
    assert run_cli_json("resume", "out") == first
    assert "2 have started" in run_cli("resume", "out", "--trials", 1, status=2).stderr
    assert "already holds a sweep" in run_cli(counter_task, "--out", "out", status=2).stderr
    assert Path("out/journal.jsonl").read_bytes() == journal

    # Trials 2 to 10 score badly, so the second-ranked trial is promoted although its checkpoint was deleted.
    offset = "(-2 if trial.number == 11 else int(trial.number > 1))"
    counter_task.write_text(COUNTER_TASK.replace("+ 1 / counter.steps", f"+ 1 / counter.steps + {offset}"))
    result = run_cli("resume", "out", "--trials", 12)
    assert "code has changed since this sweep started: task.py" in result.stderr
    second, runner_up = sweeps.show("out"), first["ranking"][1]
    assert (len(second.trials), second.best.trial, second.trials[11].state) == (12, 11, "complete")
    assert '"trial": 11' in Path("out/best/model.json").read_text()
    base = (first["trials"][runner_up]["params"]["x"] - 0.3) ** 2
    assert second.trials[runner_up].history[:3] == [{"epoch": e, "loss": base + 1 / e} for e in (1, 2, 3)]
    assert [job["start"] for job in read_events("out", "leg") if job["trial"] == runner_up][:2] == [0, 0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("minimize", "maximize", "was 'minimize loss' and is now 'maximize loss'"),
        ("[1, 2]", "[1, 3]", "data has changed"),
    ],
)
def test_resume_refuses_a_changed_task(tmp_path, old, new, message):
    source = COUNTER_TASK.replace("epochs=9", "epochs=2, data=lambda: [1, 2]")
    sweeps.debug(task := write_task(tmp_path, source), out="out")
    journal = Path("out/journal.jsonl").read_bytes()
    task.write_text(source.replace(old, new))
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.resume("out", trials=2)
    assert Path("out/journal.jsonl").read_bytes() == journal


@pytest.mark.slow
def test_a_detached_sweep_outlives_its_shell_rejects_a_second_driver_and_stops_cleanly(counter_task):
    assert "Did you mean 'x'" in run_cli(counter_task, "--set", "xx=1", "--detach", status=2).stderr
    shell = start_cli(counter_task, "--trials", 50, "--detach", *LOCAL, env={"EPOCH_SECONDS": 0.3, "EPOCH_LOG": "log"})
    directory = wait_for_exit(shell).stdout.strip()
    try:
        with pytest.raises(ProcessLookupError):  # the shell's process group is empty, so a logout signals nothing
            os.killpg(shell.pid, signal.SIGHUP)
        follower = start_cli("show", directory, "--follow")
        assert "Another process is running" in run_cli("resume", directory, status=2).stderr
        wait_until(lambda: count_recorded_epochs(directory) > 3)
        assert "running" in run_cli("list").stdout
        ancestors = psutil.Process(read_epoch_log("log")[0][2]).parents()[
            :3
        ]  # the fork server, its guard and the driver
    finally:
        assert f"sweep resume {directory}" in run_cli("stop", directory).stdout
    assert "interrupted" in run_cli("list").stdout and "Best trial so far" in wait_for_exit(follower).stdout
    wait_until(lambda: not filter_running(ancestors), 10)
    assert "not running" in run_cli("stop", directory).stdout


@pytest.mark.slow
def test_a_full_disk_is_one_error_and_resume_finishes(counter_task, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace for a small tmpfs")
    Path("disk").mkdir()
    script = 'mount -t tmpfs -o size=160k none disk && "$@"; status=$?; cp -r disk/out out; exit $status'
    prefix = ("unshare", "--mount", "sh", "-c", script, "sh")
    result = run_cli(counter_task, "--trials", 20, "--out", "disk/out", prefix=prefix, status=1)
    assert result.stderr.count("No space left on device") == 1
    assert "sweep resume disk/out" in result.stderr and "Traceback" not in result.stderr
    check_counter_sweep(run_cli_json("resume", "out"), 20)


def test_a_released_lock_and_a_stale_stop_request_do_not_block_resume(counter_task):
    sweeps.debug(counter_task, out="out", epochs=1)
    with Path("out/journal.jsonl").open() as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        with pytest.raises(sweeps.InputError, match="Another process"):
            sweeps.resume("out")
    Path("out/stop-requested").touch()
    assert sweeps.resume("out").state == "finished"
    assert not Path("out/stop-requested").exists()


@pytest.mark.slow
def test_an_incomplete_best_trial_is_exported_at_the_deadline_and_resume_finishes_it(tmp_path):
    source = """
        import os, time, torch, sweeps

        SPACE = {"wide": sweeps.Choice([False, True], default=False)}

        @sweeps.task(space=SPACE, metric="loss", goal="minimize", epochs=9)
        def train(trial):
            model = torch.nn.Linear(1, 1)
            for epoch in trial.epochs(model=model):
                if trial.params["wide"] and epoch > 4 and "SLOW" in os.environ:
                    time.sleep(600)
                torch.nn.init.constant_(model.bias, epoch)
                trial.report(loss=(0.1 if trial.params["wide"] else 1) + 1 / epoch)
    """
    text = run_cli(write_task(tmp_path, source), "--time", "35s", "--out", "out", *LOCAL, env={"SLOW": 1}).stdout
    assert "Best trial: 1 at epoch 4" in text and "No trial is better than the baseline" not in text
    assert "Finish training the best trial: sweep resume out --trials 2" in text
    assert safetensors.torch.load_file("out/best/model.safetensors")["bias"].item() == 4
    assert run_cli_json("resume", "out", "--trials", 2)["best"]["epoch"] == 9
