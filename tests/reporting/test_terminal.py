import contextlib
import csv
import io
import json
import os
import pty
import re
import signal
import urllib.request
from dataclasses import replace

import psutil
import pytest
from click.testing import CliRunner
from recorded import record_sweep
from support import LOCAL, run_cli, run_cli_json, start_cli, wait_for_exit

import sweeps
from labsweep import cli
from sweeps.reporting.explanations import compute_gain_over_first_trial, describe_significance
from sweeps.tasks.loader import list_registered_tasks


@pytest.fixture
def sweep_directory(tmp_path):
    return record_sweep(tmp_path / "runs" / "one", 30)


@pytest.mark.parametrize("command", ["", "digits", *cli.sweep.commands])
def test_every_help_has_an_example(command):
    assert re.search(r"Examples?:\s+sweep ", CliRunner().invoke(cli.sweep, [*command.split(), "--help"]).output)


@pytest.mark.parametrize("arguments", [["--help"], ["show", "runs/one"], ["list"]])
def test_quick_commands_import_no_heavy_modules(sweep_directory, arguments):
    imported = set(
        re.findall(r"\| +(\w+)$", run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": 1}).stderr, re.MULTILINE)
    )
    assert "click" in imported and not imported & {"torch", "ray", "optuna", "wandb", "numpy"}


def test_text_json_and_csv_agree_and_escape_user_text(sweep_directory):
    summary, text = run_cli_json("show", sweep_directory), run_cli("show", sweep_directory).stdout
    rows = list(csv.DictReader(io.StringIO(run_cli("show", sweep_directory, "--csv").stdout)))
    assert f"Best trial: {summary['best']['trial']} at epoch 9, loss {summary['best']['value']:.4f}" in text
    assert [(row["state"], float(row["loss"])) for row in rows] == [
        (trial["state"], trial["best_value"]) for trial in summary["trials"]
    ]
    kinds = {row["kind"] for row in rows}
    assert "'=SUM(1)" in kinds and "=SUM(1)" not in kinds
    number = next(trial["number"] for trial in summary["trials"] if "bold" in trial["params"]["kind"])
    assert "kind=[bold]\\x1b[2J" in run_cli("show", sweep_directory, "--trial", number).stdout
    assert "Its trials are 0 to 29" in run_cli("show", sweep_directory, "--trial", 30, status=2).stderr
    assert "is not a sweep" in run_cli("show", "runs", status=2).stderr


def test_list_and_compare(sweep_directory, digits_sweep):
    record_sweep(sweep_directory.with_name("two"), 3)
    assert [line.split()[:3] for line in run_cli("list").stdout.splitlines()[1:]] == [
        ["runs/one", "finished", "30"],
        ["runs/two", "finished", "3"],
    ]
    assert re.search(r"trials +30 +3\n", output := run_cli("compare", "runs/one", "runs/two").stdout)
    assert (
        "not comparable" not in output
        and "not comparable" in run_cli("compare", sweep_directory, digits_sweep["dir"]).stdout
    )


def test_tasks_shows_each_space():
    text = run_cli("tasks").stdout
    assert all(f"{name}: " in text for name in list_registered_tasks())
    assert re.search(r"momentum +0.5 to 0.95 +0.9 +optimizer is sgd", text)


def test_a_terminal_gets_the_live_view(counter_task):
    master_fd, slave_fd = pty.openpty()
    env = {"EPOCH_SECONDS": 0.2, "TERM": "xterm"}
    process = start_cli(counter_task, "--trials", 6, *LOCAL, stderr=slave_fd, env=env)
    os.close(slave_fd)
    screen = b""
    with contextlib.suppress(OSError), os.fdopen(master_fd, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            screen += chunk
    assert "Best trial:" in wait_for_exit(process).stdout
    assert re.search(rb"about \d+s left; \d/6 trials", screen) and re.search(rb"w\d  trial \d, epoch \d of \d", screen)


def test_the_dashboard_serves_the_study_on_loopback(sweep_directory):
    process = start_cli("dashboard", sweep_directory)
    try:
        url = re.search(r"http://[\d.:]+", process.stdout.readline())[0]
        with urllib.request.urlopen(f"{url}/api/studies/0", timeout=30) as response:
            assert len(json.load(response)["trials"]) == 30
        assert {socket.laddr.ip for socket in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
    finally:
        process.send_signal(signal.SIGINT)
        wait_for_exit(process, status=130)


@pytest.mark.parametrize(
    ("best_trial", "first_trial_fields", "expected_gain"),
    [
        (1, {"state": "complete"}, 0.25),
        (1, {"state": "pruned"}, None),
        (0, {"state": "complete"}, None),
        (0, {"state": "complete", "baseline": True}, None),
    ],
)
def test_gain_is_computed_only_against_a_complete_trial(sweep_directory, best_trial, first_trial_fields, expected_gain):
    summary = sweeps.show(sweep_directory)
    trials = [
        replace(summary.trials[0], best_value=0.5, **first_trial_fields),
        replace(summary.trials[1], state="complete"),
    ]
    summary = replace(summary, trials=trials, leads=[], best=replace(summary.best, trial=best_trial, value=0.25))
    assert compute_gain_over_first_trial(summary) == expected_gain
    assert ("No trial is better than the baseline." in describe_significance(summary)) == (
        "baseline" in first_trial_fields
    )
