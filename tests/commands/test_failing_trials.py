import json
from collections import Counter
from pathlib import Path

import psutil
from support import (
    COUNTER_TASK,
    LOCAL,
    check_counter_sweep,
    filter_running,
    make_faulty_task,
    read_epoch_log,
    read_events,
    run_cli,
    run_cli_json,
    write_task,
)


def test_a_failing_trial_does_not_affect_the_others(tmp_path):
    faults = """
        import ctypes
        if trial.number == 1: raise ValueError("a \\x1b[2J bad setting")
        if trial.number == 2: trial.report(train_loss=float("-inf"))
        if trial.number == 3: raise SystemExit(3)
        if trial.number == 4: ctypes.PyDLL(None).sleep(600)  # holds the GIL
        if trial.number == 5: os._exit(1)
        if epoch == 6 and not os.path.exists("crashed"):
            open("crashed", "w").write(str(trial.number))
            ctypes.string_at(0)
    """
    task = write_task(tmp_path, make_faulty_task(faults))
    arguments = (task, "--trials", 9, "--trial-timeout", "2s", "--out", "out", "--json", *LOCAL)
    result = run_cli(*arguments, env={"EPOCH_LOG": "log"})
    summary = json.loads(result.stdout)
    check_counter_sweep(summary, 9)
    assert [trial["state"] for trial in summary["trials"][1:6]] == ["failed", "diverged", "failed", "failed", "failed"]
    assert "No report for 2 s" in summary["trials"][4]["error"]
    assert "exited with status 1, 3 times in a row" in summary["trials"][5]["error"]
    assert Counter(trial for trial, *_ in read_epoch_log("log"))[5] == 3
    crashed = int(Path("crashed").read_text())
    assert summary["trials"][crashed]["state"] == "complete"
    assert [epoch for trial, epoch, *_ in read_epoch_log("log") if trial == crashed].count(
        3
    ) == 1  # from its checkpoint
    for line in ("Trial 1 failed: ValueError: a \\x1b[2J bad", "out/logs/trial-1.log", "sweep debug out --trial 1"):
        assert line in result.stderr
    assert "Traceback" not in result.stderr and "Traceback" in Path("out/logs/trial-1.log").read_text()
    assert not filter_running(psutil.Process(pid) for *_, pid, _ in read_epoch_log("log") if psutil.pid_exists(pid))


def test_an_error_after_the_loop_stops_the_sweep_with_one_traceback_and_a_retry_uses_the_checkpoint(tmp_path):
    task = write_task(tmp_path, COUNTER_TASK + "    pritn('done')\n")
    result = run_cli(task, "--trials", 20, "--out", "out", "--json", *LOCAL, status=1)
    summary = json.loads(result.stdout)
    failed = [trial["number"] for trial in summary["trials"] if trial["state"] == "failed"]
    assert result.stderr.count("Traceback") == 1 and "sweep resume out --retry-failed" in result.stderr
    assert summary["state"] == "failed" and len(failed) <= 7 and not Path("out/best").exists()
    first_failed = next(event["trial"] for event in read_events("out", "progress") if event["outcome"] == "failed")
    task.write_text(COUNTER_TASK)
    summary = run_cli_json("resume", "out", "--retry-failed", env={"EPOCH_LOG": "log"})
    check_counter_sweep(summary, 20)
    assert {summary["trials"][number]["state"] for number in failed} == {"complete"}
    assert min(epoch for trial, epoch, *_ in read_epoch_log("log") if trial == first_failed) == 4  # from its last rung


def test_retry_failed_extends_a_finished_sweep_and_a_transient_error_is_retried_automatically(tmp_path):
    faults = """
        if trial.number == 1 and os.environ.get("BUG"): raise KeyError("typo")
        if epoch == 2 and not os.path.exists("transient-error"):
            open("transient-error", "w").close()
            raise OSError(116, "Stale file handle")
    """
    result = run_cli(
        write_task(tmp_path, make_faulty_task(faults)), "--trials", 3, "--out", "out", *LOCAL, env={"BUG": 1}
    )
    assert "Retry 1 failed trial: sweep resume out --retry-failed" in result.stdout and Path("transient-error").exists()
    summary = run_cli_json("resume", "out", "--retry-failed")
    check_counter_sweep(summary, 3)
    assert not any(trial["error"] for trial in summary["trials"])


def test_nothing_is_exported_without_a_valid_trial(tmp_path):
    task = write_task(tmp_path, make_faulty_task("if epoch == 2: trial.report(loss=float('nan'))"))
    result = run_cli(task, "--trials", 4, "--out", "out", *LOCAL, status=1)
    assert "No trial gave a valid result, so nothing was exported: 4 diverged" in result.stderr
    assert not Path("out/best").exists()


def test_a_misspelled_metric_is_reported_once_and_fails_no_trial(tmp_path):
    task = write_task(tmp_path, COUNTER_TASK.replace("report(loss=", "report(los="))
    result = run_cli(task, "--trials", 4, "--out", "out", *LOCAL, status=2)
    assert result.stderr.count("without the sweep's metric 'loss'") == 1 and "Traceback" not in result.stderr
    task.write_text(COUNTER_TASK)
    summary = run_cli_json("resume", "out")
    check_counter_sweep(summary, 4)
    assert not any(trial["error"] for trial in summary["trials"])
