"""Several sweeps on one Ray cluster."""

import json
import os
import subprocess
import sys

import pytest
from clusters import start_loopback_cluster
from simulation import FaultyExecutor, Simulation
from support import make_faulty_task, read_events, run_cli, start_cli, wait_for_exit, wait_until, write_task

from sweeps.executors.fair_share import ClusterClaim, divide_cluster
from sweeps.executors.resources import Capacity

# Another job on the cluster. For each line of input it reserves that many CPUs, and counts pending placement groups.
OTHER_JOB = """
import sys, ray
ray.init(log_to_driver=False)
for line in sys.stdin:
    if int(line):
        ray.util.placement_group([{"CPU": int(line)}]).wait(90)
    print(sum(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()), flush=True)
"""


@pytest.mark.parametrize(
    ("claims", "expected_counts"),
    [
        ([(16, 1, 0), (16, 1, 0), (2, 1, 0)], [7, 7, 2]),
        ([(16, 1, 0.25), (2, 2, 2)], [8, 1]),
        ([(1, 4, 4), (16, 1, 0.25), (16, 1, 0)], [1, 0, 12]),
        ([(10**9, 0, 0), (16, 1, 0)], [0, 16]),
    ],
)
def test_a_cluster_is_divided_by_each_sweeps_dominant_resource(claims, expected_counts):
    assert divide_cluster([ClusterClaim("", *claim) for claim in claims], Capacity(16, 4)) == expected_counts


def test_workers_beyond_the_share_are_released_without_interrupting_a_job():
    simulation, executor = Simulation(60, method="random"), FaultyExecutor(gpu_ids=(None,) * 4)

    def set_limit():
        executor.worker_limit = 2 if executor.now >= 5 else None

    simulation.run_sweep(executor, on_iteration=set_limit, is_cluster=True)
    assert all(5 <= executor.release_times[worker] < 15 for worker in ("w3", "w4"))
    assert {job["worker"] for job in simulation.jobs if job["t"] > 5} == {"w1", "w2"}
    assert {event.get("outcome") for event in simulation.recorder.events} == {None, "paused", "complete"}


@pytest.mark.slow
def test_a_sweep_yields_workers_regrows_and_withdraws_its_pending_requests(tmp_path):
    write_task(tmp_path, make_faulty_task("time.sleep(0.3)"), "long.py")
    gate = f"while not os.path.exists(f'{tmp_path}/finish-{{trial.number}}'): time.sleep(0.1)"
    write_task(tmp_path, make_faulty_task(gate), "gated.py")

    def wait_for_workers(name, worker_count):
        wait_until(lambda: [len(each["workers"]) for each in read_events(name, "workers")[-1:]] == [worker_count])

    def count_pending_groups(reserved_cpu_count=0):
        print(reserved_cpu_count, file=other_job.stdin, flush=True)
        return int(other_job.stdout.readline())

    with start_loopback_cluster(2) as env:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        other_job = subprocess.Popen([sys.executable, "-c", OTHER_JOB], env=os.environ | env, **pipes)
        processes = [other_job, start_cli("long.py", "--trials", 5000, "--out", "long", "--wandb", "off", env=env)]
        try:
            wait_for_workers("long", 2)
            options = "--trials", 2, "--no-early-stop", "--out", "gated", "--wandb", "off", "--json"
            processes.append(gated := start_cli("gated.py", *options, env=env))
            wait_for_workers("gated", 1)
            wait_for_workers("long", 1)
            processes[1].kill()
            wait_for_workers("gated", 2)

            (tmp_path / "finish-0").touch()  # so that it releases a worker, which an added trial gets back
            wait_for_workers("gated", 1)
            run_cli("add", "gated", "--set", "x=0.5")
            wait_for_workers("gated", 2)

            (tmp_path / "finish-1").touch()
            wait_for_workers("gated", 1)
            count_pending_groups(reserved_cpu_count=1)
            run_cli("add", "gated", "--set", "x=0.6")
            wait_until(lambda: count_pending_groups() == 1)
            (tmp_path / "finish-2").touch()
            wait_until(lambda: count_pending_groups() == 0)
            (tmp_path / "finish-3").touch()
            summary = json.loads(wait_for_exit(gated).stdout)
        finally:
            for process in processes:
                process.kill()
                process.communicate()
    assert [trial["state"] for trial in summary["trials"]] == ["complete"] * 4
