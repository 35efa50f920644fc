"""The environment variables, as torchrun sets them, through which the ranks of a trial connect."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from unittest import mock


@contextlib.contextmanager
def reserve_port() -> Iterator[dict[str, str]]:
    """Yield variables that name a free port. It is bound but not listening, so only this trial's ranks will use it."""
    with socket.socket() as bound_socket:
        bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound_socket.bind(("", 0))
        port = str(bound_socket.getsockname()[1])
        yield {"MASTER_PORT": port, "PET_MASTER_PORT": port}  # the second is torchrun's own default


def get_rank_variables(rank: int, rank_count: int, run_id: str | None = None) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(rank_count)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": run_id or secrets.token_hex(8),
    }


@contextlib.contextmanager
def run_as_single_rank(rank_count: int) -> Iterator[None]:
    """Let a task that was written for `rank_count` ranks run in this process, as rank 0 of 1."""
    if rank_count == 1:
        yield
        return
    from torch import distributed

    was_initialized = distributed.is_initialized()
    with reserve_port() as port, mock.patch.dict(os.environ, get_rank_variables(0, 1) | port):
        try:
            yield
        finally:
            if distributed.is_initialized() and not was_initialized:
                distributed.destroy_process_group()
