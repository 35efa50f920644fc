"""Relays a connection between two nodes through Ray, so that a cluster needs no additional port or secret."""

import asyncio
import collections
import contextlib
import socket
import threading
from multiprocessing.connection import Connection
from typing import Any

import ray

from sweeps.protocol.channel import Channel

END_OF_STREAM = b""


class Mailbox:
    """An actor on the driver's node. Its queues are bounded, so that a slow receiver blocks the sender."""

    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Any]] = collections.defaultdict(lambda: asyncio.Queue(2))

    async def put_items(self, queue_name: str, *items: Any) -> None:
        for item in items:
            await self._queues[queue_name].put(item)

    async def get_item(self, queue_name: str) -> Any:
        return await self._queues[queue_name].get()


def start_relay(connection: Connection, mailbox: Any, *, send_queue: str, receive_queue: str) -> threading.Thread:
    """Copy bytes from `connection` to `send_queue`, and from `receive_queue` to it. Returns the sending thread."""

    def send_bytes() -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            with contextlib.suppress(EOFError, OSError):
                while True:
                    ray.get(mailbox.put_items.remote(send_queue, connection.recv_bytes()))
            ray.get(mailbox.put_items.remote(send_queue, END_OF_STREAM))

    def receive_bytes() -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            while (content := ray.get(mailbox.get_item.remote(receive_queue))) != END_OF_STREAM:
                with contextlib.suppress(OSError):
                    connection.send_bytes(content)
        Channel(connection).shut_down(socket.SHUT_WR)

    threading.Thread(target=receive_bytes, daemon=True).start()
    sender = threading.Thread(target=send_bytes, daemon=True)
    sender.start()
    return sender
