"""The Slurm allocation that this process runs in, if there is one."""

import contextlib
import math
import os
import re
import socket
import subprocess
import time

from sweeps.errors import InputError

QUERY_TIMEOUT_SECONDS = 20


def is_allocated() -> bool:
    return "SLURM_JOB_ID" in os.environ and "SLURM_JOB_CPUS_PER_NODE" in os.environ


def list_node_cores() -> list[int]:
    """Return the core count of each node. Slurm writes 4, 4 and 2 as `4(x2),2`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_JOB_CPUS_PER_NODE"])
    return [int(cores) for cores, times in runs for _ in range(int(times or 1))]


def is_on_compute_node() -> bool:
    """Return False in the shell that `salloc` opens on a login node."""
    return is_allocated() and "SLURMD_NODENAME" in os.environ


def has_other_nodes() -> bool:
    return is_allocated() and (len(list_node_cores()) > 1 or not is_on_compute_node())


def get_allocated_cores() -> float:
    """Return the job's cores on this node. On some sites the CPU affinity includes more."""
    return list_node_cores()[int(os.environ.get("SLURM_NODEID", 0))] if is_on_compute_node() else math.inf


def has_no_gpus() -> bool:
    """Return whether Slurm allocated no GPU on this node. On some sites other jobs' GPUs are still visible."""
    return is_on_compute_node() and os.environ.get("CUDA_VISIBLE_DEVICES", "NoDevFiles") == "NoDevFiles"


def _run_query(*command: str) -> str:
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", check=True, timeout=QUERY_TIMEOUT_SECONDS
    ).stdout.strip()


def get_remaining_seconds() -> float:
    """Return the time until the job's time limit."""
    if not is_allocated():
        return math.inf
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        job = os.environ["SLURM_JOB_ID"]
        # For a job array's id, squeue lists every task.
        output = _run_query("squeue", "--noheader", "--format=%A %L", f"--jobs={job}")
        if parts := re.search(rf"^{job} (?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)$", output, re.MULTILINE):
            return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86_400, 3_600, 60, 1), strict=True))
    return float(os.environ.get("SLURM_JOB_END_TIME", "inf")) - time.time()  # a container may have no squeue


def compute_save_margin(allocated_seconds: float) -> float:
    """Return the seconds to reserve for saving before the time limit: 1% of it, from 1 to 10 minutes, at most 1/3."""
    return min(max(60, 0.01 * allocated_seconds), 600, allocated_seconds / 3)


def find_local_address(host: str) -> str:
    """Return the address at which `host` reaches this machine. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((host, 9))
        address = str(route.getsockname()[0])
    return "127.0.0.2" if address == "127.0.0.1" else address  # Ray would replace 127.0.0.1 with a LAN address


def find_head_address() -> str:
    try:
        last_node = _run_query("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[-1]
        match = re.search(r"NodeAddr=(\S+)", _run_query("scontrol", "show", "node", last_node))
        return find_local_address(match[1] if match else last_node)
    except (OSError, subprocess.SubprocessError) as error:
        raise InputError(
            f"Cannot find the Slurm job's other nodes: {error}. To use only this node, add --executor local."
        ) from None
