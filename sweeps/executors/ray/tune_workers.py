"""Runs workers as Ray Tune trials. Each serves the driver until either of them exits.

With one Tune trial per job, Tune would end idle workers and their paused trials, and cancel starting workers.
"""

import pickle
import re
import secrets
import threading
import time
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, override

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.executors.local import start_worker_groups
from sweeps.executors.ray.cluster_lease import ClusterLease
from sweeps.executors.ray.executor import REQUEST_FILE_NAME, WorkerRequest
from sweeps.executors.ray.tunnel import END_OF_STREAM, Mailbox, start_relay
from sweeps.executors.resources import Capacity, Resources
from sweeps.protocol.messages import FatalError, WorkerDown, WorkerLimit
from sweeps.worker.worker import serve_driver

MAX_CAUSE_LENGTH = 600
LEASE_REFRESH_SECONDS = 1


class MachineWorkers(tune.Trainable):
    """All workers of a private Ray. It starts while the driver imports the task, on which their number depends."""

    @override
    def step(self) -> dict[str, Any]:
        socket_path = self.config["socket_path"]
        while not (request_path := Path(socket_path).with_name(REQUEST_FILE_NAME)).exists():
            time.sleep(0.02)
        request: WorkerRequest = pickle.loads(request_path.read_bytes())
        start_worker_groups(socket_path, request.resources, request.gpu_ids)
        threading.Event().wait()  # until the bridge ends this process
        return {"done": True}


class ClusterWorker(tune.Trainable):
    """One worker, so that it fits a node of any size and can be released separately."""

    @override
    def step(self) -> dict[str, Any]:
        gpu_ids = ",".join(sorted(map(str, ray.get_gpu_ids()))) or None
        mailbox, name = ray.get_actor(self.config["mailbox_name"]), self.trial_id
        worker_connection, relay_connection = Pipe()
        ray.get(mailbox.put_items.remote("new workers", name))
        sender = start_relay(relay_connection, mailbox, send_queue=f"from {name}", receive_queue=f"to {name}")
        serve_driver([worker_connection], host=ray.util.get_node_ip_address(), gpu_ids=gpu_ids)
        sender.join(timeout=2)
        return {"done": True}


class WorkerSearcher(Searcher):
    """Suggests a Tune trial whenever fewer than `target_worker_count` and `worker_limit` exist."""

    def __init__(self, target_worker_count: int, config: dict[str, Any]) -> None:
        super().__init__()
        self.target_worker_count = target_worker_count
        self.worker_limit: int | None = None
        self._config = config
        self._trial_ids: set[str] = set()

    def count_excess_trials(self) -> int:
        return len(self._trial_ids) - min(self.target_worker_count, self.worker_limit or self.target_worker_count)

    @override
    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if self.count_excess_trials() >= 0:
            return None
        self._trial_ids.add(trial_id)
        return dict(self._config)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._trial_ids.discard(trial_id)

    @override
    def save(self, checkpoint_path: str) -> None:
        """Save nothing: a resumed sweep starts new workers."""


class WorkerScheduler(FIFOScheduler):
    """Stops the pending Tune trials that exceed the target. They would take freed resources, or start nodes."""

    def __init__(self, searcher: WorkerSearcher) -> None:
        super().__init__()
        self._searcher = searcher

    @override
    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        for trial in tune_controller.get_trials()[::-1]:
            if trial.status == "PENDING" and self._searcher.count_excess_trials() > 0:
                tune_controller.stop_trial(trial)
        return super().choose_trial_to_run(tune_controller)


def describe_ray_error(error_text: str) -> str:
    """Return one line with the cause that Ray reports. Its messages also hold stack frames, process tables and ids."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", error_text).strip() or "no cause"
    if "running low on memory" in text:
        return (
            "Ray's memory monitor killed a worker, because its node was low on memory. "
            "Run fewer trials at once with --cpus, or start the node's Ray with RAY_memory_monitor_refresh_ms=0"
        )
    cause = (re.findall(r"^(?:ModuleNotFound|Import)Error: .*", text, re.MULTILINE) or text.splitlines())[-1].strip()
    if re.search(r"No module named '(sweeps|labsweep)\b", cause):
        return f"Ray reports: {cause}. Install labsweep on every node"
    return f"Ray reports: {cause[:MAX_CAUSE_LENGTH].rstrip('.')}"


class ErrorCallback(tune.Callback):
    def __init__(self, on_error: Callable[[str, str], None]) -> None:
        self._on_error = on_error

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        # `trial.get_error` reads the copy in the experiment's storage, which Tune has not synced yet.
        error_text = Path(trial.error_file).read_text(encoding="utf-8", errors="replace")
        self._on_error(trial.trial_id, describe_ray_error(error_text))

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # tune.Tuner pickles its callbacks, and `_on_error` holds a connection


def run_machine_workers(
    socket_path: str, *, storage_directory: Path, send_to_driver: Callable[[WorkerDown], None]
) -> None:
    """Run the workers of a private Ray, forever."""
    searcher = WorkerSearcher(1, {"socket_path": socket_path})
    _run_tuner(MachineWorkers, searcher, storage_directory, lambda _, reason: send_to_driver(WorkerDown(reason)))


def run_cluster_workers(
    resources: Resources,
    socket_path: str,
    *,
    storage_directory: Path,
    get_capacity: Callable[[], Capacity],
    receive_worker_count: Callable[[], int],
    send_to_driver: Callable[[WorkerDown | WorkerLimit | FatalError], None],
) -> None:
    """Run workers that connect to `socket_path`, forever. `receive_worker_count` blocks until their target changes."""
    mailbox_name = secrets.token_hex(8)
    searcher = WorkerSearcher(resources.worker_count, {"mailbox_name": mailbox_name})
    relayed_workers: set[str] = set()

    def track_worker_count() -> None:
        while True:
            searcher.target_worker_count = receive_worker_count()

    def track_worker_limit() -> None:
        lease = ClusterLease(resources, get_capacity)
        while True:
            limit = lease.compute_limit(searcher.target_worker_count)
            searcher.worker_limit = limit.worker_count  # first, or Tune would replace the released workers
            send_to_driver(limit)
            time.sleep(LEASE_REFRESH_SECONDS)

    def connect_new_workers() -> None:
        try:
            while worker := ray.get(mailbox.get_item.remote("new workers")):
                relayed_workers.add(worker)
                start_relay(Client(socket_path), mailbox, send_queue=f"to {worker}", receive_queue=f"from {worker}")
        except ray.exceptions.RayError as error:
            cause = describe_ray_error(str(error))
            send_to_driver(FatalError(f"The actor that connects the workers has died. {cause}."))

    def on_error(worker: str, reason: str) -> None:
        if worker in relayed_workers:  # a dead worker cannot end its own stream
            mailbox.put_items.remote(f"from {worker}", pickle.dumps(WorkerDown(reason)), END_OF_STREAM)
        else:
            send_to_driver(WorkerDown(reason))

    strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class: Any = ray.remote(Mailbox)
    mailbox = actor_class.options(
        name=mailbox_name, num_cpus=0, max_concurrency=100_000, scheduling_strategy=strategy
    ).remote()
    for target in (track_worker_count, track_worker_limit, connect_new_workers):
        threading.Thread(target=target, daemon=True).start()
    bundles = tune.PlacementGroupFactory([{"CPU": resources.cpus, "GPU": resources.gpus}])
    _run_tuner(tune.with_resources(ClusterWorker, bundles), searcher, storage_directory, on_error)


def _run_tuner(
    trainable: Any, searcher: WorkerSearcher, storage_directory: Path, on_error: Callable[[str, str], None]
) -> None:
    tune.Tuner(
        trainable,
        tune_config=tune.TuneConfig(search_alg=searcher, scheduler=WorkerScheduler(searcher), num_samples=-1),
        run_config=tune.RunConfig(
            storage_path=str(storage_directory),
            verbose=0,
            callbacks=[ErrorCallback(on_error)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
