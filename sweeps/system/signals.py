"""Turns SIGINT, SIGTERM and SIGHUP into `Interrupted`. The sweep directory is consistent wherever that is raised."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from sweeps.errors import Interrupted

_received, _deferring = threading.Event(), threading.Event()


def _handle_signal(*_: object) -> None:
    # A second signal must not interrupt the cleanup after the first.
    if not _received.is_set():
        _received.set()
        if not _deferring.is_set():
            raise Interrupted


def check_interrupted() -> None:
    """Raise `Interrupted` if a signal was deferred, or if a library caught its exception."""
    if _received.is_set():
        raise Interrupted


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Raise only from `check_interrupted`, so that the tuner's state is consistent when it saves its trials."""
    _deferring.set()
    try:
        yield
    finally:
        _deferring.clear()
    check_interrupted()


@contextlib.contextmanager
def handle_interrupts() -> Iterator[None]:
    """Install the signal handlers, unless they are installed or this is not the main thread."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _handle_signal:
        yield
        return
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, _handle_signal) for number in numbers}
    try:
        yield
    except Exception:
        check_interrupted()  # an interrupted import, for example, raises another exception
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()
