"""Runs under `srun` on each node of an allocation, and starts a Ray node with that node's cores and GPUs.

Its arguments are the head's address and the sweep's --gpus. It exits when `srun` closes its standard input.
"""

import os
import subprocess
import sys
import threading

from sweeps.executors.ray.bridge import prepare_ray_environment
from sweeps.executors.resources import count_usable_cores, is_cpu_only
from sweeps.system import slurm
from sweeps.system.gpus import list_visible_gpus
from sweeps.system.processes import enable_subreaper, exit_with_descendants
from sweeps.system.scratch import ScratchDirectory, get_socket_directory

# Any free ports, so that two jobs can share a node.
PORT_OPTIONS = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")


def run_node(head_address: str, gpus_option: str) -> None:
    enable_subreaper()
    gpu_ids = [] if is_cpu_only(None if gpus_option == "None" else int(gpus_option)) else list_visible_gpus()
    temp_directory = ScratchDirectory(parent=get_socket_directory()).path
    options = [f"--address={head_address}", f"--num-cpus={count_usable_cores()}", f"--num-gpus={len(gpu_ids)}"]
    options += [*PORT_OPTIONS, f"--node-ip-address={slurm.find_local_address(head_address.rpartition(':')[0])}"]
    node = subprocess.Popen(
        [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--temp-dir={temp_directory}", *options],
        stdin=subprocess.DEVNULL,
        env=os.environ | prepare_ray_environment(temp_directory, gpu_ids),
    )
    threading.Thread(target=lambda: (sys.stdin.read(), exit_with_descendants()), daemon=True).start()
    sys.exit(node.wait())


if __name__ == "__main__":
    run_node(*sys.argv[1:])
