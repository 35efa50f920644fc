"""The child process that runs Ray and Tune.

Its arguments are the file descriptor of its connection, a temporary directory, and the driver's socket path.
"""

import contextlib
import os
import queue
import re
import secrets
import site
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from sweeps.executors.ray.executor import ConnectRequest
from sweeps.executors.resources import Capacity
from sweeps.protocol.channel import Channel
from sweeps.protocol.messages import FatalError, Notice
from sweeps.system import slurm
from sweeps.system.processes import enable_subreaper, exit_with_descendants
from sweeps.worker.worker import REAL_HOME_VARIABLE, remove_launcher_variables

RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # the journal is the only record
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",
}
# Removed for `srun`, whose single task on each node gets all of the job's resources there.
SLURM_TASK_VARIABLE = re.compile(
    r"SRUN_CPUS_PER_TASK|SLURM_((CPUS|GPUS|TRES)_PER_TASK|(GPU|TRES)_BIND|NTASKS_PER_(GPU|TRES))"
)
SRUN_OPTIONS = (
    "--ntasks-per-node=1", "--whole", "--overlap", "--no-kill", "--export=ALL", "--cpu-bind=none", "--mpi=none",
    "--kill-on-bad-exit=0", "--wait=0",
)  # fmt: skip
SLURM_JOIN_TIMEOUT_SECONDS = 180
SIGNAL_DELAY_SECONDS = 5  # when a job is cancelled, the driver may receive its signal later than srun
HEARTBEAT_SECONDS = 1


def prepare_ray_environment(temp_directory: Path, gpu_ids: list[str]) -> dict[str, str]:
    """Create a HOME for a Ray that we start, and return that Ray's environment variables.

    Ray queries the cloud metadata addresses unless its HOME has ray_bootstrap_config.yaml. It also stores its
    authentication token there, which keeps the token private to this sweep.
    """
    home_directory = temp_directory / "home"
    home_directory.mkdir()
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
        "PYTHONUSERBASE": site.getuserbase(),
        REAL_HOME_VARIABLE: str(Path.home()),
        "HOME": str(home_directory),
        "RAY_worker_niceness": "0",  # by default any other job on a shared machine would starve the trials
        "RAY_memory_monitor_refresh_ms": "0",  # the monitor kills a worker with all its trials; the kernel kills one
        # Tune cannot use the Python process that Ray would start for each CPU, since its actors have a runtime_env.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def start_ray(temp_directory: Path, cpu_count: int, **options: Any) -> None:
    import ray

    os.environ |= prepare_ray_environment(temp_directory, [])
    ray.init(
        address="local",
        num_cpus=cpu_count,
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=str(temp_directory),
        **options,
    )


def start_slurm_cluster(temp_directory: Path, request: ConnectRequest, channel: Channel) -> None:
    """Start a head that runs no trials, and a Ray node on each machine of the Slurm allocation."""
    import ray

    variables = remove_launcher_variables(os.environ)
    start_ray(temp_directory, 0, _node_ip_address=request.slurm_head_address)
    node_count = len(slurm.list_node_cores())
    deadline = time.monotonic() + SLURM_JOIN_TIMEOUT_SECONDS
    command = ["srun", f"--nodes={node_count}", f"--ntasks={node_count}", *SRUN_OPTIONS]
    command += [sys.executable, "-P", "-m", "sweeps.executors.ray.slurm_node"]
    command += [ray.get_runtime_context().gcs_address, str(request.run_config.gpus)]
    environment = {name: value for name, value in variables.items() if not SLURM_TASK_VARIABLE.fullmatch(name)}
    log_path = temp_directory / "srun.log"
    with log_path.open("wb") as log:
        srun = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd="/", env=environment)

    def read_log_tail() -> str:
        return log_path.read_text(encoding="utf-8", errors="replace").strip()[-600:]

    while (joined_count := sum(node["Alive"] for node in ray.nodes()) - 1) < node_count:
        if srun.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(
                f"{joined_count} of {node_count} nodes joined. Each needs this Python and labsweep. {read_log_tail()}"
            )
        time.sleep(0.2)

    def report_srun_exit() -> None:
        srun.wait()
        time.sleep(SIGNAL_DELAY_SECONDS)
        channel.send_message(FatalError(f"Ray has exited on all of the job's nodes. {read_log_tail()}"))

    threading.Thread(target=report_srun_exit, daemon=True).start()


def compute_capacity(nodes: list[dict[str, Any]]) -> Capacity:
    """Sum the resources in `ray.nodes()`, except Apple GPUs, which Ray counts although they lack CUDA."""
    node_resources = [node["Resources"] for node in nodes if node["Alive"]]
    gpus = [
        int(resources.get("GPU", 0))
        for resources in node_resources
        if not any(re.match(r"accelerator_type:(M\d\b|Apple)", key.replace("-", " ")) for key in resources)
    ]
    cpus = [int(resources.get("CPU", 0)) for resources in node_resources]
    return Capacity(sum(cpus), sum(gpus), max(gpus, default=0), max(cpus, default=0), is_cluster=True)


def report_capacity(channel: Channel, expected: Capacity) -> None:
    """Send the larger of the current and the `expected` capacity, forever. This is the head's heartbeat."""
    import ray

    while True:
        current = compute_capacity(ray.nodes())
        capacity = replace(
            current,
            cpu_count=max(current.cpu_count, expected.cpu_count),
            gpu_count=max(current.gpu_count, expected.gpu_count),
            max_gpus_per_node=max(current.max_gpus_per_node or 0, expected.max_gpus_per_node or 0),
        )
        channel.send_message(capacity)
        time.sleep(HEARTBEAT_SECONDS)


def run_bridge(channel: Channel, temp_directory: Path, socket_path: str) -> None:
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read_requests() -> None:
        for message in channel.iter_messages():
            requests.put(message)
        exit_with_descendants()  # the connection closes even if the driver is killed

    enable_subreaper()
    threading.Thread(target=read_requests, daemon=True).start()
    request: ConnectRequest = requests.get()
    address = request.run_config.address
    os.environ |= RAY_VARIABLES  # Ray reads these and the following variables on import
    if address:
        action = f"join the Ray cluster at {address}"
    elif request.slurm_head_address:  # the other nodes cannot read a token file in this HOME
        action = "start Ray on Slurm"
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    else:
        action = "start Ray"
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # binds to loopback
    os.chdir(temp_directory)  # Ray adds the working directory to the workers' import path
    try:
        import ray

        from sweeps.executors.ray.autoscaling import request_capacity
        from sweeps.executors.ray.tune_workers import run_cluster_workers, run_machine_workers

        if address:
            ray.init(address=address, log_to_driver=False)
        elif request.slurm_head_address:
            start_slurm_cluster(temp_directory, request, channel)
        else:
            start_ray(temp_directory, 1)  # for its one actor, which divides the machine as the driver requests
    except Exception as error:
        traceback.print_exc()
        remedy = ". Install ray[tune], or add --executor local." if isinstance(error, ImportError) else ""
        channel.send_message(FatalError(f"Cannot {action}: {error}{remedy}", is_input_error=bool(address)))
        return
    storage_directory = temp_directory / "tune"
    scale_up: contextlib.AbstractContextManager[Capacity] = contextlib.nullcontext(Capacity(0, 0))
    if address:
        scale_up = request_capacity(
            request.run_config, lambda: compute_capacity(ray.nodes()), lambda text: channel.send_message(Notice(text))
        )
    with scale_up as expected_capacity:
        threading.Thread(target=report_capacity, args=[channel, expected_capacity], daemon=True).start()
        if not address and not request.slurm_head_address:
            run_machine_workers(socket_path, storage_directory=storage_directory, send_to_driver=channel.send_message)
            return
        resources = requests.get().resources
    run_cluster_workers(
        resources,
        socket_path,
        storage_directory=storage_directory,
        get_capacity=lambda: compute_capacity(ray.nodes()),
        receive_worker_count=lambda: requests.get().resources.worker_count,
        send_to_driver=channel.send_message,
    )


if __name__ == "__main__":
    try:
        os.set_inheritable(int(sys.argv[1]), False)
        run_bridge(Channel(Connection(int(sys.argv[1]))), Path(sys.argv[2]), sys.argv[3])
    except BaseException:
        traceback.print_exc()
    finally:
        exit_with_descendants()
