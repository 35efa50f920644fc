"""Determines whether a cluster's autoscaler will add the resources that a sweep lacks. Runs in the bridge.

Ray does not expose the node types that an autoscaler can start, so this requests resources and watches the response.
"""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from sweeps.executors.resources import Capacity
from sweeps.storage.config import RunConfig

SCALE_UP_TIMEOUT_SECONDS = 20  # an autoscaler checks the demand every 5 s
STATUS_TIMEOUT_SECONDS = 8  # a cluster that has just started has no status yet


def read_status() -> str:
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "ray.scripts.scripts", "status", f"--address={address}"]
    return subprocess.run(command, capture_output=True, encoding="utf-8").stdout


def has_autoscaler(status: str) -> bool:
    """Parse the output of `ray status`. Without an autoscaler, each node's type is `node_<id>`."""
    active_section = re.search(r"^Active:\n(.*?)^Pending:", status, re.DOTALL | re.MULTILINE)
    node_types = re.findall(r"^ \d+ (\S+)", active_section[1], re.MULTILINE) if active_section else []
    return any(not re.fullmatch("node_[0-9a-f]+", name) for name in node_types)


def has_pending_nodes(status: str) -> bool:
    return bool(re.search(r"^Pending:\n (?!\(no pending)", status, re.MULTILINE))


def _find_shortfalls(run_config: RunConfig, capacity: Capacity) -> Iterator[tuple[str, int, int]]:
    """Yield (resource, total count, count per trial) for each lacking resource. Without --gpus, GPUs come first."""
    trial_gpus, trial_cpus = run_config.gpus_for_each_trial, run_config.ranks
    gpu_count = max(trial_gpus, capacity.gpu_count) if run_config.gpus is None else run_config.gpus
    if gpu_count > capacity.gpu_count:
        yield "GPU", min(gpu_count, trial_gpus * (run_config.trials or gpu_count)), trial_gpus
    cpu_count = run_config.cpus or trial_cpus
    if not run_config.gpus and not capacity.gpu_count and cpu_count > capacity.cpu_count:
        yield "CPU", min(cpu_count, trial_cpus * (run_config.trials or cpu_count)), trial_cpus


def _wait_for_scale_up(has_grown: Callable[[], bool], log: Callable[[str], None], had_pending_nodes: bool) -> bool:
    """Return whether the autoscaler responds. A pending node shows that only if none was pending before."""
    last_activity_time = last_log_time = time.monotonic()
    while time.monotonic() - last_activity_time < SCALE_UP_TIMEOUT_SECONDS:
        is_launching = has_pending_nodes(read_status())
        if has_grown() or (is_launching and not had_pending_nodes):
            return True
        if is_launching:
            last_activity_time = time.monotonic()
        if time.monotonic() - last_log_time > SCALE_UP_TIMEOUT_SECONDS:
            last_log_time = time.monotonic()
            log("Waiting for the pending nodes to report their resources.")
    return False


@contextlib.contextmanager
def request_capacity(
    run_config: RunConfig, get_capacity: Callable[[], Capacity], log: Callable[[str], None]
) -> Iterator[Capacity]:
    """Yield the capacity that the autoscaler is adding, which may be zero. The request lasts until the block ends."""
    initial, status = get_capacity(), ""
    shortfalls = list(_find_shortfalls(run_config, initial))
    deadline = time.monotonic() + STATUS_TIMEOUT_SECONDS
    while shortfalls and "Active:" not in (status := read_status()) and time.monotonic() < deadline:
        time.sleep(0.5)
    has_grown = {
        "GPU": lambda: get_capacity().gpu_count > initial.gpu_count,
        "CPU": lambda: get_capacity().cpu_count > initial.cpu_count,
    }
    for resource, total_count, trial_share in shortfalls if has_autoscaler(status) else []:
        log(f"Asking the cluster's autoscaler for {total_count} {resource}{'s' if total_count > 1 else ''}.")
        groups = [placement_group([{resource: trial_share}]) for _ in range(max(1, total_count // trial_share))]
        try:
            if _wait_for_scale_up(has_grown[resource], log, has_pending_nodes(status)):
                log("The autoscaler is adding nodes. Trials start as the nodes join.")
                gpu_count = (run_config.gpus or total_count) if resource == "GPU" else 0
                yield Capacity(run_config.cpus or total_count, gpu_count, trial_share, is_cluster=True)
                return
            log(f"The autoscaler has started no node with {resource}s.")
        finally:
            for group in groups:
                remove_placement_group(group)
    yield Capacity(0, 0)
