"""The connection between the driver and one worker. Files are sent in chunks, which bounds memory use."""

import contextlib
import pickle
import queue
import secrets
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

CHUNK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class _FileRequest:
    path: str
    file_name: str


@dataclass(frozen=True)
class _FileChunk:
    file_name: str
    content: bytes


@dataclass(frozen=True)
class _FileResponse:
    error: OSError | None


def send_pickled(connection: Connection, message: object) -> None:
    """Replace `Connection.send`, whose failure leaves a BytesIO view in a cycle that crashes Python 3.12's GC."""
    connection.send_bytes(pickle.dumps(message))


class Channel:
    """A thread-safe connection for messages and files. Received files are written to `download_directory`."""

    def __init__(self, connection: Connection, download_directory: Path | None = None) -> None:
        self.download_directory = download_directory
        self._connection = connection
        self._send_lock = threading.Lock()
        self._responses: queue.SimpleQueue[_FileResponse] = queue.SimpleQueue()

    def send_message(self, message: object) -> None:
        with self._send_lock, contextlib.suppress(ConnectionError):  # `iter_messages` detects a closed peer
            send_pickled(self._connection, message)

    def send_file(self, path: Path, file_name: str) -> None:
        """Copy `path` to `file_name` in the peer's download directory."""
        with path.open("rb") as file:
            self.send_message(_FileChunk(file_name, file.read(CHUNK_BYTES)))  # even if it is empty
            while chunk := file.read(CHUNK_BYTES):
                self.send_message(_FileChunk(file_name, chunk))

    def fetch_file(self, path: str) -> Path:
        """Download the peer's `path`. Call it from one thread at a time, other than that of `iter_messages`."""
        assert self.download_directory
        file_name = secrets.token_hex(8)
        self.send_message(_FileRequest(path, file_name))
        if error := self._responses.get().error:
            raise error
        return self.download_directory / file_name

    def iter_messages(self) -> Iterator[Any]:
        """Yield messages until either end closes. Raises OSError if a received file cannot be written."""
        while True:
            try:
                message = self._connection.recv()
            except (EOFError, OSError):
                return
            if isinstance(message, _FileChunk) and self.download_directory:
                with (self.download_directory / message.file_name).open("ab") as file:
                    file.write(message.content)
            elif isinstance(message, _FileRequest):
                threading.Thread(target=self._serve_file, args=[message], daemon=True).start()
            elif isinstance(message, _FileResponse):
                self._responses.put(message)
            else:
                yield message

    def _serve_file(self, request: _FileRequest) -> None:
        try:
            self.send_file(Path(request.path), request.file_name)
        except OSError as error:
            self.send_message(_FileResponse(error))
        else:
            self.send_message(_FileResponse(None))

    def shut_down(self, how: int = socket.SHUT_RDWR) -> None:
        """Shut the socket down. Unlike closing it, this wakes the threads that are blocked on it."""
        with (
            contextlib.suppress(OSError),
            socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate,
        ):
            duplicate.shutdown(how)
