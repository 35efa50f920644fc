"""Error reporting and cleanup when Ray kills a worker, or the bridge is killed."""

import pytest
from clusters import start_loopback_cluster
from support import (
    count_recorded_epochs,
    filter_running,
    list_descendants,
    make_faulty_task,
    read_events,
    run_cli,
    start_cli,
    wait_for_exit,
    wait_until,
    write_task,
)

from sweeps.executors.ray.tune_workers import describe_ray_error

# With these, a memory monitor that runs kills every worker.
LOW_MEMORY_THRESHOLD = {"RAY_memory_usage_threshold": "0.001", "RAY_memory_monitor_refresh_ms": "100"}


@pytest.mark.parametrize(
    ("message", "suggests_installation"),
    [
        ("The actor died\nModuleNotFoundError: No module named 'sweeps'\n\nDuring handling\nRuntimeError: x", True),
        ("The actor died\nModuleNotFoundError: No module named 'psutil'", False),
        ("The actor died unexpectedly\nThe actor is dead because its node has died.", False),
    ],
)
def test_installation_is_suggested_only_when_ray_cannot_import_labsweep(message, suggests_installation):
    description = describe_ray_error(message)
    assert message.splitlines()[1].rstrip(".") in description
    assert ("Install labsweep" in description) == suggests_installation


@pytest.mark.slow
def test_the_embedded_ray_runs_no_memory_monitor_and_nothing_outlives_a_killed_bridge(tmp_path):
    task = write_task(tmp_path, make_faulty_task("assert not any(name.startswith('PMI') for name in os.environ)"))
    env = LOW_MEMORY_THRESHOLD | {"EPOCH_SECONDS": 0.5, "PMI_SIZE": 2, "PMIX_RANK": 0}
    driver = start_cli(task, "--trials", 99, "--cpus", 1, "--out", "out", "--wandb", "off", env=env)
    try:
        wait_until(lambda: count_recorded_epochs("out") > 3 or driver.poll() is not None)
        processes = filter_running(list_descendants(driver))
        next(process for process in processes if "sweeps.executors.ray.bridge" in process.cmdline()).kill()
    finally:
        result = wait_for_exit(driver, status=1, timeout=30)
    assert "Ray has stopped" in result.stderr and "sweep resume out" in result.stderr
    wait_until(lambda: not filter_running(processes), 5)


@pytest.mark.slow
def test_a_clusters_memory_monitor_is_named_as_the_cause(counter_task):
    with start_loopback_cluster(cpu_count=1, head_env=LOW_MEMORY_THRESHOLD) as env:
        result = run_cli(counter_task, "--trials", 2, "--wandb", "off", env=env, status=1)
    assert "Ray's memory monitor killed a worker" in result.stderr, result.stderr
    assert "install" not in result.stderr.lower() and "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_lost_job_records_rays_cause_of_the_workers_death(tmp_path):
    fault = """
        import psutil
        if not os.path.exists("killed"):
            open("killed", "w").close()
            next(parent for parent in psutil.Process().parents() if parent.cmdline()[0].startswith("ray::")).kill()
            time.sleep(60)
    """
    with start_loopback_cluster(cpu_count=1) as env:
        run_cli(write_task(tmp_path, make_faulty_task(fault)), "--trials", 1, "--out", "out", "--wandb", "off", env=env)
    (error,) = [event["error"] for event in read_events("out", "progress") if event["outcome"] == "lost"]
    assert error.startswith("Ray reports:") and "worker process" in error.lower(), error
