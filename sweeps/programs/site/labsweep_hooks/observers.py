"""Installs the hooks that send the monitor what a program logs."""

from __future__ import annotations

import json
import os
from pathlib import Path

from .connection import MonitorConnection
from .environment import report_credential_variables
from .imports import call_when_imported
from .loggers import observe_loggers
from .offline_client import configure_client
from .output import observe_stream
from .tracking import RecordObserver

MONITOR_VARIABLE = "LABSWEEP_MONITOR"  # the path of a JSON file that `open_monitor` writes


def install_observers() -> None:
    if not (settings_path := os.environ.get(MONITOR_VARIABLE)):
        return
    settings = json.loads(Path(settings_path).read_bytes())
    connection = MonitorConnection(settings["socket_path"])
    report_credential_variables(
        settings["credential_pattern"], settings["inherited_variables"], connection.send_message
    )
    call_when_imported("wandb", lambda wandb: configure_client(wandb, settings["wandb"], RecordObserver(connection)))
    observe_loggers(connection)
    for stream_name in ("stdout", "stderr") if settings["pattern"] else ():
        observe_stream(stream_name, settings["pattern"], settings["required_text"], connection)
