"""A real two-node Slurm cluster, on the loopback interface of a private network namespace."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from clusters import Host, can_create_namespaces, kill_process_tree
from support import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")


def find_slurm_skip_reason():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"needs {', '.join(missing)} on PATH"
    return None if can_create_namespaces() else "needs root, to create a network namespace"


@contextlib.contextmanager
def start_slurm_cluster(core_count):
    """Yield a function that runs a command in the cluster and returns its output."""
    with contextlib.ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        root.chmod(0o755)
        (root / "key").write_bytes(os.urandom(128))
        (root / "key").chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        (root / "slurm.conf").write_text(
            f"""
            ClusterName=test
            SlurmctldHost={host}(127.0.0.1)
            SlurmctldPort=6817
            SlurmUser=root
            AuthInfo=socket={root}/munge,cred_expire=5
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=pmi2
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            SlurmdParameters=config_overrides
            StateSaveLocation={root}/state
            SlurmctldPidFile={root}/controller.pid
            SlurmdPidFile={root}/%n.pid
            SlurmdSpoolDir={root}/%n
            NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=6818 CPUs={core_count}
            NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=6819 CPUs={core_count}
            PartitionName=all Nodes=n1,n2 Default=YES State=UP
            """
        )
        env = {**os.environ, "SLURM_CONF": str(root / "slurm.conf")}
        log = cleanup.enter_context(Path("slurm.log").open("w"))

        machine = Host([])
        cleanup.callback(machine.power_off)
        machine.run_script("ip address add 127.0.0.2/8 dev lo")  # with 127.0.0.1 alone, Slurm resolves no address
        prefix = machine.get_command_prefix(Path.cwd())

        def run_command(*command):
            return subprocess.run([*prefix, *map(str, command)], env=env, capture_output=True, text=True).stdout.strip()

        def start_daemon(*command):
            cleanup.callback(kill_process_tree, subprocess.Popen([*prefix, *command], env=env, stdout=log, stderr=log))

        files = (f"--{name}-file={root}/{name}" for name in ("key", "pid", "seed"))
        start_daemon("munged", "--foreground", "--force", f"--socket={root}/munge", *files)
        wait_until((root / "munge").exists)
        start_daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            start_daemon("slurmd", "-D", "-N", node)
        wait_until(lambda: run_command("sinfo", "--noheader", "--format=%D %T") == "2 idle")
        yield run_command
