"""Real Ray clusters for tests: one node on loopback, or several in separate namespaces."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from support import wait_until

RAY = str(Path(sys.executable).with_name("ray"))
RAY_OPTIONS = ("--block", "--object-store-memory=200000000", "--disable-usage-stats")


def prepare_ray_environment(home):
    # Without this file, Ray queries the cloud metadata addresses.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def kill_process_tree(process):
    with contextlib.suppress(psutil.Error):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()


def start_node(command, env, log):
    with Path(log).open("w") as file:
        process = subprocess.Popen(command, env=os.environ | env | {"PYTHONUNBUFFERED": "1"}, stdout=file, stderr=file)
    wait_until(lambda: "Ray runtime started" in Path(log).read_text() or process.poll() is not None)
    assert process.poll() is None, Path(log).read_text()
    return process


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def start_loopback_cluster(cpu_count, gpu_ids="", options=(), head_env=None, port=None):
    """Yield the environment variables for a driver. The GPUs are declared, but do not exist."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temp:
        port = port or find_free_port()
        env = prepare_ray_environment(temp) | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ADDRESS": f"127.0.0.1:{port}",
        }
        gpu_count = len(gpu_ids.split(",")) if gpu_ids else 0
        options = [
            *options,
            f"--port={port}",
            f"--num-cpus={cpu_count}",
            f"--num-gpus={gpu_count}",
            f"--temp-dir={temp}",
        ]
        options += ["--include-dashboard=false", "--min-worker-port=0", "--max-worker-port=0"]
        head = start_node(
            [RAY, "start", "--head", *RAY_OPTIONS, *options],
            env | {"CUDA_VISIBLE_DEVICES": gpu_ids} | (head_env or {}),
            f"{temp}/log",
        )
        try:
            yield env
        finally:
            kill_process_tree(head)


@contextlib.contextmanager
def start_autoscaling_cluster(**node_env):
    """Ray's own autoscaler with its test provider: a head with CPUs, and up to two nodes that declare two GPUs each.

    Ray's AutoscalingCluster would do the same, but first stops every Ray on the machine.
    """
    port = find_free_port()
    node_types = {
        "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "gpu": {
            "resources": {"CPU": 2, "GPU": 2, "object_store_memory": 2 * 10**8},
            "node_config": {},
            "max_workers": 2,
        },
    }
    config = {
        "cluster_name": "test",
        "provider": {
            "type": "fake_multinode",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": node_types,
        "head_node_type": "ray.head.default",
        "max_workers": 2,
        "idle_timeout_minutes": 0.2,
        "upscaling_speed": 9,
        "cluster_synced_files": [],
        **{name: {} for name in ("auth", "file_mounts")},
        **{
            f"{name}_commands": []
            for name in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
        },
    }
    Path("autoscaling.json").write_text(json.dumps(config))
    head = {
        **node_env,
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": "0",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
    with start_loopback_cluster(
        1, options=[f"--autoscaling-config={Path('autoscaling.json').absolute()}"], head_env=head, port=port
    ) as env:
        yield env


def count_live_nodes(env):
    code = "import ray; ray.init(log_to_driver=False); print(sum(node['Alive'] for node in ray.nodes()))"
    variables = os.environ | {name: str(value) for name, value in env.items()}
    return int(subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, check=True).stdout)


def can_create_namespaces():
    probe = ["unshare", "--net", "--mount", "--pid", "--fork", "ip", "link", "add", "probe0", "type", "bridge"]
    return (
        all(map(shutil.which, ("unshare", "nsenter", "ip")))
        and not subprocess.run(probe, capture_output=True).returncode
    )


class Host:
    """A simulated machine: network, mount and PID namespaces, in which each of `hidden_directories` is empty."""

    def __init__(self, hidden_directories):
        mounts = "".join(f"mount -t tmpfs none '{directory}' && " for directory in hidden_directories)
        isolated = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        script = f"{mounts}ip link set lo up && echo ready && exec sleep 900"
        self._unshare_process = subprocess.Popen([*isolated, "sh", "-c", script], stdout=subprocess.PIPE, cwd="/")
        with self._unshare_process.stdout:
            assert self._unshare_process.stdout.readline() == b"ready\n"
        self.pid = psutil.Process(self._unshare_process.pid).children()[0].pid

    def get_command_prefix(self, directory="/"):
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--pid", f"--wdns={directory}"]

    def run_script(self, script):
        return subprocess.run(
            [*self.get_command_prefix(), "sh", "-ec", script], check=True, capture_output=True, text=True
        ).stdout

    def count_received_bytes(self):
        return next(
            int(line.split()[1]) for line in self.run_script("cat /proc/net/dev").splitlines() if "eth0" in line
        )

    def power_off(self):
        self._unshare_process.kill()
        self._unshare_process.wait()


class Network(contextlib.ExitStack):
    """Ray nodes on a private bridge. Only the head can see `workdir`."""

    address = "10.77.0.1:6379"

    def __init__(self, workdir):
        super().__init__()
        self.workdir, self.nodes = workdir, []
        self.temp_directory, home = (self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")) for _ in range(2))
        short_timeouts = {
            f"RAY_health_check_{name}": value for name, value in (("period_ms", "1000"), ("timeout_ms", "3000"))
        }
        self.env = prepare_ray_environment(home) | short_timeouts | {"TMPDIR": self.temp_directory}
        self.switch = self._create_host([])
        self.switch.run_script("ip link add bridge0 type bridge; ip link set bridge0 up")

    def _create_host(self, hidden_directories):
        host = Host(hidden_directories)
        self.callback(host.power_off)
        return host

    def add_node(self, cpu_count, env=None):
        number = len(self.nodes) + 1
        node = self._create_host([self.temp_directory] if number == 1 else [self.temp_directory, self.workdir])
        link = ["ip", "link", "add", f"port{number}", "netns", str(self.switch.pid), "type", "veth"]
        subprocess.run([*link, "peer", "name", "eth0", "netns", str(node.pid)], check=True)
        self.switch.run_script(f"ip link set port{number} master bridge0 up")
        node.run_script(f"ip address add 10.77.0.{number}/24 dev eth0; ip link set eth0 up")
        role = [f"--address={self.address}"] if self.nodes else ["--head", "--include-dashboard=false"]
        command = [
            *node.get_command_prefix(),
            RAY,
            "start",
            *role,
            *RAY_OPTIONS,
            f"--num-cpus={cpu_count}",
            f"--node-ip-address=10.77.0.{number}",
        ]
        self.callback(
            kill_process_tree, start_node(command, self.env | (env or {}), self.workdir / f"node{number}.log")
        )
        self.nodes.append(node)
        return node
