"""A thread of the trial's process that receives the program's file accesses, from the kernel and from the hooks."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable

from sweeps.programs.files.seccomp import handle_notification, install_write_filter
from sweeps.programs.site.labsweep_hooks.file_access import DENIED, PERMITTED, WRITES_OBSERVED, Operation

HOOK_TIMEOUT_SECONDS = 5  # A process may be suspended between connecting and sending.


class AccessObserver:
    """
    Args:
        address: the path of the socket to which the hooks connect.
        is_permitted: called with the absolute, unresolved path and the operation, while the caller is blocked.

    Attributes:
        has_listener: whether the kernel reports writes. Otherwise only Python's are seen.
    """

    def __init__(self, address: str, is_permitted: Callable[[str, Operation], bool]) -> None:
        self._is_permitted, self.has_listener, self._has_decoded_call = is_permitted, False, False
        self._server = socket.create_server(address, family=socket.AF_UNIX)
        self._parent_socket, self._child_socket = socket.socketpair()
        self._thread = threading.Thread(target=self._serve_requests, daemon=True)

    def prepare_child(self) -> None:
        """Call this in the program's process, between the fork and the program's start."""
        if (listener := install_write_filter()) is not None:
            socket.send_fds(self._child_socket, [b"listener"], [listener])
            os.close(listener)
        for each in (self._server, self._parent_socket, self._child_socket):
            each.close()

    def start(self) -> None:
        """Call this after the fork, which must not copy a second thread."""
        self._thread.start()

    def close(self) -> None:
        self._child_socket.shutdown(socket.SHUT_WR)
        if self._thread.is_alive():
            self._thread.join()
        for each in (self._server, self._parent_socket, self._child_socket):
            each.close()

    def _serve_requests(self) -> None:
        poller = select.poll()
        for each in (self._server, self._parent_socket):
            poller.register(each, select.POLLIN)
        with contextlib.ExitStack() as cleanup:
            while True:
                for descriptor, events in poller.poll():
                    if descriptor == self._server.fileno():
                        self._handle_hook_request()
                    elif descriptor == self._parent_socket.fileno():
                        if not (listeners := socket.recv_fds(self._parent_socket, 16, 1)[1]):
                            return
                        self.has_listener = True
                        cleanup.callback(os.close, listeners[0])
                        poller.register(listeners[0], select.POLLIN)
                    elif events & select.POLLIN:
                        self._has_decoded_call |= handle_notification(descriptor, self._is_permitted)
                    else:  # All of the program's processes have exited.
                        poller.unregister(descriptor)

    def _handle_hook_request(self) -> None:
        with contextlib.suppress(OSError), self._server.accept()[0] as connection:
            connection.settimeout(HOOK_TIMEOUT_SECONDS)
            operation, _, path = os.fsdecode(connection.recv(2**16)).partition(" ")
            if path and self._is_permitted(path, Operation(operation)):
                connection.send(WRITES_OBSERVED if self._has_decoded_call else PERMITTED)
            else:
                connection.send(DENIED)
