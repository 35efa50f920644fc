import pytest
from clusters import count_live_nodes, start_autoscaling_cluster
from support import check_counter_sweep, read_epoch_log, read_events, run_cli, run_cli_json, wait_until

from sweeps.executors.ray.autoscaling import has_autoscaler, has_pending_nodes

STATUS = "Node status\n---\nActive:\n{}\nIdle:\n (no idle nodes)\nPending:\n {}\nRecent failures:\n (no failures)\n"


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (STATUS.format(" 1 node_3fa9", "(no pending nodes)"), False),
        (STATUS.format(" 1 head", "gpu, 2 launching"), True),
        ("", False),
    ],
)
def test_autoscaler_and_pending_nodes_are_parsed_from_the_status(status, expected):
    assert (has_autoscaler(status), has_pending_nodes(status)) == (expected, expected)


@pytest.mark.slow
def test_gpu_nodes_are_started_for_a_sweep_and_released(counter_task):
    with start_autoscaling_cluster(EPOCH_LOG="trained", EPOCH_SECONDS="1") as env:
        options = (counter_task, "--trials", 6, "--wandb", "off")
        check_counter_sweep(run_cli_json(*options, "--gpus", 4, "--gpus-per-trial", 2, "--out", "out", env=env), 6)
        worker_counts = [len(event["workers"]) for event in read_events("out", "workers")]
        assert (
            {gpu_ids for *_, gpu_ids in read_epoch_log("trained")} == {"0,1"}
            and max(worker_counts) == 2
            and worker_counts[-1] == 1
        )
        wait_until(lambda: count_live_nodes(env) == 1)

        result = run_cli(counter_task, "--trials", 1, "--epochs", 1, "--wandb", "off", env=env)
        assert "Asking the cluster's autoscaler for 1 GPU" in result.stderr and "on 1 GPU" in result.stderr
