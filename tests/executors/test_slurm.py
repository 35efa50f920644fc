import math
import shlex
from pathlib import Path

import pytest
from slurm import find_slurm_skip_reason, start_slurm_cluster
from support import (
    LOCAL,
    SWEEP,
    check_counter_sweep,
    count_recorded_epochs,
    make_faulty_task,
    read_events,
    run_cli,
    wait_until,
    write_task,
)

import sweeps
from sweeps.executors.resources import count_usable_cores
from sweeps.system import slurm
from sweeps.worker.worker import remove_launcher_variables

TASK = make_faulty_task(
    """
    assert "SLURM_NTASKS" not in os.environ and "lsw-" not in os.environ["HOME"]
    assert not any(name.startswith("PMI") for name in os.environ)
    with open(f"nodes-{os.environ['SLURM_JOB_ID']}", "a") as nodes:
        print(os.environ["SLURMD_NODENAME"], os.environ.get("RAY_AUTH_TOKEN"), file=nodes)
    """
)


def test_a_node_has_the_allocations_cores_and_no_unallocated_gpus(monkeypatch):
    variables = {"SLURM_JOB_ID": "1", "SLURM_JOB_CPUS_PER_NODE": "4(x2),1", "SLURM_NODEID": "2", "SLURMD_NODENAME": "c"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert (slurm.list_node_cores(), count_usable_cores(), slurm.has_no_gpus()) == ([4, 4, 1], 1, True)


@pytest.mark.parametrize(
    ("squeue_time", "seconds"), [("9:05", 545), ("1:00:00", 3600), ("2-01:00:30", 176_430), ("UNLIMITED", math.inf)]
)
def test_remaining_time_is_parsed_from_squeue(monkeypatch, squeue_time, seconds):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "1")
    monkeypatch.setattr(slurm, "_run_query", lambda *_: f"2 0:10\n1 {squeue_time}")
    assert slurm.get_remaining_seconds() == seconds


def test_only_a_launchers_rank_variables_are_removed():
    removed = ["PMI_SIZE", "PMI_FD", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MPI_LOCALNRANKS"]
    kept = ["SLURM_JOB_ID", "OMPI_MCA_btl", "MPI_HOME", "PMID", "OMP_NUM_THREADS"]
    assert list(remove_launcher_variables(dict.fromkeys([*removed, "SLURM_NTASKS", *kept], "2"))) == kept


@pytest.mark.slow
@pytest.mark.skipif(bool(find_slurm_skip_reason()), reason=str(find_slurm_skip_reason()))
def test_on_real_slurm_a_sweep_is_cancelled_requeued_and_stops_before_its_time_limit():
    write_task(".", TASK)

    def submit_sweep(out, *options, sbatch=("--nodes=2", "--time=20"), epoch_seconds=0.5):
        command = shlex.join([SWEEP, "task.py", "--out", out, "--resume", *map(str, options)])
        script = f"EPOCH_SECONDS={epoch_seconds} {command}; echo status $?"
        return run_command(
            "sbatch",
            "--parsable",
            "--requeue",
            "--open-mode=append",
            f"--output={out}.log",
            *sbatch,
            f"--wrap={script}",
        )

    def wait_for_job_end(job):
        wait_until(lambda: not run_command("squeue", "--noheader", f"--jobs={job}"), 200)

    def wait_for_more_epochs():
        epoch_count = count_recorded_epochs("wide")
        wait_until(lambda: count_recorded_epochs("wide") > epoch_count + 1, 200)

    with start_slurm_cluster(core_count=2) as run_command:
        wide = ("wide", "--trials", 24, "--wandb", "off")
        short = submit_sweep("short", "--trials", 99, *LOCAL, sbatch=("--nodelist=n1", "--time=1"), epoch_seconds=1)
        cancelled = submit_sweep(*wide)
        wait_for_more_epochs()
        run_command("scancel", cancelled)
        wait_for_job_end(cancelled)
        assert sweeps.show("wide").state == "interrupted"

        requeued = submit_sweep(*wide)
        wait_for_more_epochs()
        run_command("scontrol", "requeue", requeued)
        wait_until(lambda: run_command("squeue", "--noheader", "--format=%T", f"--jobs={requeued}") == "PENDING")
        run_command("scontrol", "update", f"JobId={requeued}", "StartTime=now")
        wait_for_job_end(requeued)
        wait_for_job_end(short)

    check_counter_sweep(sweeps.show("wide").to_dict(), 24)
    assert (
        len(read_events("wide", "resumed")) == 2
        and max(len(event["workers"]) for event in read_events("wide", "workers")) == 2
    )
    node_tokens = [
        line.split() for job in (cancelled, requeued) for line in Path(f"nodes-{job}").read_text().splitlines()
    ]
    assert {node for node, _ in node_tokens} == {"n1", "n2"} and len({token for _, token in node_tokens}) == 3
    assert Path("short.log").read_text().endswith("status 75\n") and sweeps.show("short").state == "interrupted"
    assert max(len(event["workers"]) for event in read_events("short", "workers")) == 1
    assert "has finished" in run_cli("task.py", "--out", "wide", "--resume", "--trials", 24).stderr
