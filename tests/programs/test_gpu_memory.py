"""A program releases torch's cached GPU memory before it is suspended."""

import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from sweeps.programs import monitor, site
from sweeps.space.objective import Objective
from sweeps.tasks.tracking import TrackingConfig

SCRIPT = """
import sys, types
def empty_cache():
    with open("released", "a") as file:
        file.write(str(epoch))
sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(empty_cache=empty_cache))
from labsweep_hooks.observers import install_observers
install_observers()
for epoch in (1, 2, 3):
    print("loss", epoch)
"""


@pytest.mark.parametrize(("device_type", "expected"), [("cuda", ["1", "13"]), ("cpu", ["", ""])])
def test_cached_memory_is_released_at_each_pause(device_type, expected, monkeypatch):
    monkeypatch.setattr(monitor, "MESSAGE_TIMEOUT_SECONDS", 60)
    (released := Path("released")).touch()
    losses, released_at_pause = [], []

    def report(loss=None):
        losses.extend([loss] if loss else [])
        if loss in (1, 3):
            with trial.context.set_pause_context.call_args.args[0]():
                released_at_pause.append(released.read_text())

    trial = mock.Mock(number=0, report=report, device=types.SimpleNamespace(type=device_type))
    trial.context.tracking = TrackingConfig()
    options = {"config": {}, "project_directory": Path.cwd(), "working_directory": Path.cwd()}
    with monitor.open_monitor(
        trial, objective=Objective("loss", "minimize"), pattern=r"loss (\d)", **options
    ) as program:
        env = os.environ | program.environment | {"PYTHONPATH": site.__path__[0]}
        program.run(lambda output: subprocess.Popen([sys.executable, "-S", "-c", SCRIPT], env=env, stdout=output))
    assert (losses, released_at_pause) == ([1, 2, 3], expected)
