"""The program's connection to its monitor. Each message blocks until it is acknowledged, so a trial can pause."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from typing import Any

ACKNOWLEDGEMENT = b"+"
RELEASE_REQUEST = b" "  # precedes a pause. The program echoes it; a late echo is whitespace in its next message.


class TrialEnded(SystemExit):
    """The sweep has dropped this trial. Its `finally` blocks run as the program exits."""


def _release_gpu_memory() -> None:
    if torch := sys.modules.get("torch"):
        with contextlib.suppress(Exception):  # the program's next CUDA call raises a CUDA error again
            torch.cuda.empty_cache()  # does nothing before CUDA is initialized


class MonitorConnection:
    def __init__(self, socket_path: str) -> None:
        self._socket_path, self._connected_pid, self._has_ended = socket_path, 0, False
        self._main_thread = os.getpid(), threading.get_ident()

    def send_message(self, message: dict[str, Any]) -> None:
        """Send `message` as JSON and wait for the monitor. Raises `TrialEnded`, once, if the trial has been dropped."""
        if self._has_ended:
            return
        if self._connected_pid != os.getpid():
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(None)  # a pause may outlast the program's `socket.setdefaulttimeout`
            connection.connect(self._socket_path)
            self._lock, self._socket, self._connected_pid = threading.RLock(), connection, os.getpid()
        with self._lock:
            try:
                self._socket.sendall(json.dumps(message).encode() + b"\n")
                while (reply := self._socket.recv(1)) == RELEASE_REQUEST:
                    _release_gpu_memory()
                    self._socket.sendall(RELEASE_REQUEST)
                self._has_ended = reply != ACKNOWLEDGEMENT
            except ConnectionError:
                self._has_ended = True
        if self._has_ended:
            if self._main_thread != (os.getpid(), threading.get_ident()):  # an exception would end only this thread
                os.kill(self._main_thread[0], signal.SIGTERM)
            raise TrialEnded(128 + signal.SIGTERM)
