"""Every command that a report prints runs, in each state of a sweep."""

import html
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import LOCAL_OPTIONS, make_faulty_task, write_task

import sweeps
from labsweep import cli
from sweeps.commands import session
from sweeps.errors import Interrupted, SweepError
from sweeps.reporting.report import write_report
from sweeps.storage.sweep_directory import SweepDirectory

OUTPUT_DIRECTORY = "my sweep's results"
FAULT = "if os.path.exists('fault') and {}: raise RuntimeError('injected fault')"


def read_report():
    return Path(OUTPUT_DIRECTORY, "report.html").read_text()


def list_commands():
    return list(dict.fromkeys(map(html.unescape, re.findall("<code>(.*?)</code>", read_report().split("<script")[0]))))


def run_commands(expected_names):
    """Run each command on its own copy of the sweep, and assert which commands there are."""
    commands = [shlex.split(command)[1:] for command in list_commands()]
    assert [words[0] for words in commands] == expected_names
    Path("fault").unlink(missing_ok=True)
    shutil.copytree(OUTPUT_DIRECTORY, "original")
    for words in commands:
        assert not cli.sweep.main(words, standalone_mode=False), words
        shutil.rmtree(OUTPUT_DIRECTORY)
        shutil.copytree("original", OUTPUT_DIRECTORY)


def run_sweep(failure_condition="False", **options):
    Path("fault").touch()
    task = write_task(".", make_faulty_task(FAULT.format(failure_condition)))
    sweeps.run(task, out=OUTPUT_DIRECTORY, **{"trials": 2, "epochs": 2, "seed": 0, **LOCAL_OPTIONS, **options})


@pytest.mark.slow
def test_commands_of_a_finished_sweep():
    write_task(".", "parameters: {x: {min: 0.5, max: 0.9}}\nmethod: random", "space.yaml")
    run_sweep("trial.number == 1", trials=30, cpus=1, space="space.yaml")
    assert "--space" in list_commands()[-1]
    run_commands(["debug", "resume", "confirm", "export", "retrain", "resume"])


@pytest.mark.slow
def test_an_aborted_sweep_reports_its_traceback_and_commands():
    with pytest.raises(SweepError):
        run_sweep("True")
    assert re.search(r'(?s)was aborted.*<pre id="traceback">[^<]*Traceback[^<]*in inject_fault', read_report())
    run_commands(["debug", "resume"])


@pytest.mark.slow
def test_commands_of_an_interrupted_and_of_a_running_sweep():
    with pytest.raises(Interrupted):
        run_sweep(on_start=lambda directory: Path(directory, "stop-requested").touch())
    assert "This sweep was interrupted" in read_report() and "started 0 of 2 trials" in read_report()
    run_commands(["resume"])
    shutil.rmtree("original")
    write_report(SweepDirectory(OUTPUT_DIRECTORY), "running")
    run_commands(["show", "stop"])


@pytest.mark.slow
def test_a_task_without_a_file_gets_python_calls(monkeypatch):
    task = sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=1)(
        lambda trial: trial.report(loss=trial.params["x"])
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(session, "finalize_sweep", lambda *_: 1 / 0)
        sweeps.run(task, out=OUTPUT_DIRECTORY, trials=2, **LOCAL_OPTIONS)
    assert re.search(r'(?s)was aborted.*<pre id="traceback">Traceback[^<]*ZeroDivisionError', read_report())
    (command,) = list_commands()
    assert len(eval(command, {"sweeps": sweeps, "task": task}).trials) == 12


@pytest.mark.slow
def test_commands_of_a_sweep_with_a_model_and_a_queued_configuration():
    sweeps.run("logistic", out=OUTPUT_DIRECTORY, trials=1, epochs=2, **LOCAL_OPTIONS)
    sweeps.add(OUTPUT_DIRECTORY, set={"lr": 0.0123})
    write_report(SweepDirectory(OUTPUT_DIRECTORY))
    run_commands(["resume", "export", "export", "retrain"])
