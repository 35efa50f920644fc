"""Workers on this machine, without Ray. Workers are threads of the driver; trials are still processes."""

import contextlib
import threading
from multiprocessing.connection import Client

from sweeps.executors.connected import ConnectedExecutor
from sweeps.executors.resources import Resources
from sweeps.worker.worker import serve_driver


def start_worker_groups(socket_path: str, resources: Resources, gpu_ids: list[str]) -> None:
    """Start a thread for the workers of each GPU, or for all CPU workers. Each restarts while the driver listens."""
    gpus_per_group = max(1, int(resources.gpus))
    group_count = max(1, resources.gpu_count // gpus_per_group)

    def run_group(visible_ids: str | None) -> None:
        with contextlib.suppress(ConnectionError, FileNotFoundError):
            while True:
                connections = [Client(socket_path) for _ in range(resources.worker_count // group_count)]
                serve_driver(connections, host="this machine", gpu_ids=visible_ids)

    for offset in range(0, group_count * gpus_per_group, gpus_per_group):
        visible_ids = ",".join(gpu_ids[offset : offset + gpus_per_group]) if resources.gpus else None
        threading.Thread(target=run_group, args=[visible_ids], daemon=True).start()


class LocalExecutor(ConnectedExecutor):
    def start_workers(self, resources: Resources) -> None:
        self.resources = resources
        start_worker_groups(self._socket_path, resources, self._gpu_ids)
