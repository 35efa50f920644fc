"""Placement on a real Ray cluster that declares two GPUs."""

import json
from collections import Counter

import pytest
from clusters import start_loopback_cluster
from support import check_counter_sweep, make_faulty_task, read_epoch_log, read_events, run_cli, write_task

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with start_loopback_cluster(cpu_count=4, gpu_ids="3,5") as env:
        yield env


def test_jobs_spread_over_the_gpus_and_a_failing_one_is_quarantined(cluster, tmp_path):
    faults = """
        assert trial.device.type == "cuda" and os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        if os.environ["CUDA_VISIBLE_DEVICES"] == "5" and os.path.exists("broken"):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        if trial.number == 18:
            open("broken", "w").close()
    """
    task = write_task(
        tmp_path, "import os; os.environ.update(EPOCH_LOG='log', EPOCH_SECONDS='0.2')" + make_faulty_task(faults)
    )
    result = run_cli(task, "--gpus", 2, "--trials", 40, "--wandb", "off", "--json", env=cluster)
    check_counter_sweep(summary := json.loads(result.stdout), 40)
    assert not any(trial["error"] for trial in summary["trials"]) and result.stderr.count("gpu5 is quarantined") == 1
    jobs = Counter(job["worker"].split()[-1] for job in read_events(summary["dir"], "leg"))
    assert set(jobs) == {"gpu3", "gpu5"} and min(jobs.values()) >= 6
    assert len({job["worker"] for job in read_events(summary["dir"], "leg")}) >= 4
    assert {gpu for *_, gpu in read_epoch_log("log")} == {"3", "5"}


def test_too_many_gpus_and_a_wrong_token_are_rejected(cluster, counter_task):
    assert "3 GPUs, but the cluster has 2" in run_cli(counter_task, "--gpus", 3, env=cluster, status=2).stderr
    result = run_cli(counter_task, env=cluster | {"RAY_AUTH_TOKEN": "0" * 64}, status=2)
    assert "token" in result.stderr.lower() and "Traceback" not in result.stderr


def test_a_node_with_mig_devices_rejects_several_ranks(counter_task):
    with start_loopback_cluster(cpu_count=2, gpu_ids="MIG-a,MIG-b") as env:
        result = run_cli(counter_task, "--ranks", 2, "--trials", 1, "--wandb", "off", env=env, status=2)
    assert "NCCL does not support MIG" in result.stderr and "Traceback" not in result.stderr
