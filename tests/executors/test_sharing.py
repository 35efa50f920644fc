"""Several sweeps on one machine: the division, the lease files, and the tuner within a share."""

import dataclasses
import json
import math
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from simulation import FaultyExecutor, Simulation
from support import (
    LOCAL,
    check_counter_sweep,
    make_faulty_task,
    read_events,
    run_cli,
    start_cli,
    wait_for_exit,
    wait_until,
    write_task,
)

from sweeps.executors import sharing
from sweeps.executors.devices import Device, PeakMemoryHistory
from sweeps.executors.fair_share import divide_machine
from sweeps.executors.resources import count_usable_cores
from sweeps.system import leases
from sweeps.system.leases import FILE_PREFIX, Claim, Lease, LeaseFile, read_leases

CORES, GPUS = tuple("0123"), ("GPU-0", "GPU-1")
OWN_UID, OTHER_UID = os.geteuid(), os.geteuid() + 54321


@pytest.fixture(autouse=True)
def fixed_refresh_interval(monkeypatch):
    monkeypatch.setattr(sharing, "MAX_REFRESH_FRACTION", math.inf)


def make_lease(uid=OWN_UID, cores=Claim(CORES, 1, 4), **fields):  # noqa: B008
    return Lease(uid=uid, cores=cores, name="night", **fields)


def list_shares(*arrivals):
    arrivals = [dataclasses.replace(lease, start_time_ns=index) for index, lease in enumerate(arrivals)]
    shares = divide_machine(arrivals[::-1])
    return [shares[lease] for lease in arrivals]


@pytest.mark.parametrize(
    ("claims", "expected_counts"),
    [
        ([(1, 1, 4)], [4]),
        ([(1, 1, 4)] * 3, [2, 1, 1]),
        ([(1, 1, 4)] * 6, [1, 1, 1, 1, 0, 0]),
        ([(1, 1, 4), (1, 1, 1)], [3, 1]),
        ([(1, 1, 4)] * 5 + [(2, 1, 4)], [1, 1, 0, 0, 0, 2]),
        ([(1, 4, 1), (1, 1, 4)], [4, 0]),
        ([(1, 4, 1), (2, 1, 4)], [4, 2]),
        ([(uid, 1, 4) for uid in range(5)], [1] * 5),
    ],
)
def test_cores_are_divided_among_accounts_and_then_among_their_sweeps(claims, expected_counts):
    shares = list_shares(*(make_lease(uid, Claim(CORES, size, count)) for uid, size, count in claims))
    assert [len(share.core_ids) for share in shares] == expected_counts


def test_a_sweep_leaves_the_only_gpu_that_another_can_use_and_a_waiting_sweep_claims_no_cores():
    claims = [Claim(GPUS, 1, 2), Claim(GPUS[:1], 1, 1), Claim(GPUS, 1, 2)]
    shares = list_shares(*(make_lease(gpus=claim) for claim in claims))
    assert [(share.gpu_ids, len(share.core_ids)) for share in shares] == [(["GPU-1"], 2), (["GPU-0"], 2), ([], 0)]


def test_no_claims_of_other_accounts_reduce_a_sweep_below_an_equal_part():
    rng, ids = random.Random(0), tuple(map(str, range(12)))
    for _ in range(300):
        arrivals = [
            make_lease(rng.randint(1, 3), Claim(tuple(rng.sample(ids, 8)), rng.choice([1, 1, 2, 8, 2**60]), count))
            for count in rng.choices([1, 3, 2**60], k=rng.randint(0, 8))
        ]
        arrivals.append(make_lease(0, Claim(ids, 1, 12)))
        shares = list_shares(*arrivals)
        assert len(shares[-1].core_ids) >= 12 // len({lease.uid for lease in arrivals})
        assigned = Counter()
        for lease, share in zip(arrivals, shares, strict=True):
            assert set(share.core_ids) <= set(lease.cores.ids)
            assert len(share.core_ids) <= lease.cores.group_count * lease.cores.group_size
            assigned.update((lease.uid, core_id) for core_id in share.core_ids)
        assert set(assigned.values()) == {1}


def test_a_lease_is_readable_by_all_is_recreated_and_ends_with_its_sweep(lease_directory):
    lease_file = LeaseFile(make_lease(held_ids=CORES))
    (path,) = lease_directory.iterdir()
    assert path.stat().st_mode & 0o777 == 0o644
    lease_file.update_lease(held_ids=())
    assert read_leases(lease_directory) == [lease_file.lease] and lease_file.read_other_leases() == []
    os.utime(path, (0, 0))
    assert read_leases(lease_directory) == []
    path.unlink()
    lease_file.update_lease()
    assert read_leases(lease_directory) == [lease_file.lease]
    lease_file.close()
    assert list(lease_directory.iterdir()) == []


def test_an_unwritable_lease_directory_costs_one_warning(monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setenv("LABSWEEP_LEASE_DIR", "file/leases")
    lease_file = LeaseFile(make_lease())
    lease_file.update_lease()
    assert lease_file.read_other_leases() == [] and capsys.readouterr().err.count("LABSWEEP_LEASE_DIR") == 1


def test_malformed_files_are_ignored_and_a_lease_needs_a_live_process(tmp_path):
    record = json.loads(json.dumps(make_lease(OTHER_UID), default=vars))
    changes = [{"name": 1}, {"name": []}, {"pid": "1"}, {"held_ids": [[]]}, {"start_time_ns": 1e999}, {"gpus": None}]
    changes += [{"cores": record["cores"] | {"group_size": 0}}, {"padding": " " * leases.MAX_LEASE_BYTES}]
    changes += [{"name": "\x1b[2J<b>\n" + "x" * 1000}]  # the only valid one
    for index, text in enumerate(["", "[]", "\0\xff", "[" * 60_000, *(json.dumps(record | c) for c in changes)]):
        Path(f"{FILE_PREFIX}{index}").write_text(text)
    code = "import fcntl, os, sys\nfor n in os.listdir(): fcntl.lockf(os.open(n, os.O_RDWR), fcntl.LOCK_EX)\ninput('.')"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.read(1) == b"."
        Path(f"{FILE_PREFIX}link").symlink_to(f"{FILE_PREFIX}{index}")
        Path(f"{FILE_PREFIX}directory").mkdir()
        os.mkfifo(f"{FILE_PREFIX}fifo")
        assert [(lease.uid, lease.name) for lease in read_leases(tmp_path)] == [(OWN_UID, "__2J_b__" + "x" * 52)]
        holder.kill()
    assert read_leases(tmp_path) == [] and len(list(tmp_path.iterdir())) == 3


def test_paused_trials_hold_at_most_half_of_the_sweeps_part_of_the_memory():
    host = Device("host", PeakMemoryHistory(), available_bytes=80, total_bytes=100)
    budgets = [dataclasses.replace(host, share_fraction=part).compute_paused_budget(1) for part in (1, 0.5, 0)]
    assert budgets == [40, 25, -1]


class PollingExecutor(FaultyExecutor):
    def poll_messages(self, handle_message, timeout_seconds):
        super().poll_messages(handle_message, min(timeout_seconds, 0.5))


def run_shared_sweep(get_other_leases, gpu_ids=(None,) * 4, trial_count=100, **options):
    """Return the simulation, and its running jobs and held ids by time. `get_other_leases` takes the time."""
    simulation, executor = Simulation(trial_count, method="random"), PollingExecutor(gpu_ids=gpu_ids)
    lease_file = LeaseFile(Lease(cores=Claim(CORES), start_time_ns=1))
    lease_file.read_other_leases = lambda: get_other_leases(executor.now)
    controllers, samples = [], {}

    def update_share():
        pool = simulation.tuner.pool
        if not controllers:
            uuids = {gpu_id: f"GPU-{gpu_id}" for gpu_id in gpu_ids if gpu_id}
            arguments = lease_file, executor, pool, simulation.recorder
            controllers.append(sharing.ShareController(*arguments, gpu_uuids=uuids, name="own"))
        controllers[0].update_share()
        job_count = sum(process.state == "running" for process in pool.processes.values())
        samples[executor.now] = max(job_count, samples.get(executor.now, [0])[0]), lease_file.lease.held_ids
        assert executor.now < 2000

    simulation.run_sweep(executor, on_iteration=update_share, **options)
    lease_file.close()
    return simulation, samples


def list_notices(simulation):
    return list(dict.fromkeys(event["notice"] for event in simulation.recorder.events if event.get("notice")))


def get_first_job_time(simulation):
    return simulation.jobs[0]["t"] + simulation.recorder.excluded_seconds


def get_max_job_count(samples, start_time, end_time):
    return max(count for time, (count, _) in samples.items() if start_time <= time < end_time)


def test_a_lone_sweep_records_the_same_events_as_without_a_lease():
    expected = Simulation(30, method="random")
    expected.run_sweep(PollingExecutor(gpu_ids=(None,) * 4))
    assert run_shared_sweep(lambda _: [], trial_count=30)[0].recorder.events == expected.recorder.events


def test_a_sweep_shrinks_at_rungs_and_grows_back():
    other = make_lease(OTHER_UID, pid=7)
    simulation, samples = run_shared_sweep(lambda now: [other] if 5 <= now < 30 else [])
    assert [get_max_job_count(samples, *times) for times in [(0, 5), (12, 30), (31, 40)]] == [4, 2, 4]
    assert [len(samples[time][1]) for time in (4, 20, 35)] == [4, 2, 4]
    assert {event.get("outcome") for event in simulation.recorder.events} == {None, "paused", "complete"}
    assert list_notices(simulation) == [
        f"Sharing this machine with {OTHER_UID}'s sweep night (pid 7). This sweep has 2 of 4 cores."
    ]
    last_event = [event for event in simulation.recorder.events if event["event"] == "workers"][-1]
    assert (len(last_event["workers"]), last_event["notice"], last_event.get("share")) == (4, None, None)


@pytest.mark.parametrize(("core_ids", "expected_fraction"), [(CORES, 0.5), (tuple("4567"), 1)])
def test_memory_is_divided_only_with_sweeps_that_can_use_the_same_cores(core_ids, expected_fraction):
    other = make_lease(OTHER_UID, Claim(core_ids, 1, 4), held_ids=core_ids[:1], start_time_ns=0)
    simulation, _ = run_shared_sweep(lambda _: [other], trial_count=6)
    assert {worker.host.share_fraction for worker in simulation.tuner.pool.workers.values()} == {expected_fraction}


def test_a_queued_sweep_says_for_whom_it_waits_and_keeps_its_time_limit():
    other = make_lease(gpus=Claim(GPUS[:1], 1, 1), start_time_ns=0, pid=7)
    simulation, _ = run_shared_sweep(lambda now: [other] if now < 500 else [], ("0",) * 2, 6, seconds=100)
    (notice,) = list_notices(simulation)
    assert notice.startswith("Waiting for a GPU, behind ") and notice.endswith("'s sweep night (pid 7).")
    assert get_first_job_time(simulation) == 500 and simulation.reason == "trials"


@pytest.mark.parametrize(("uid", "expected_time"), [(OWN_UID, 400), (OTHER_UID, sharing.HANDOVER_TIMEOUT_SECONDS)])
def test_a_new_sweep_waits_for_running_jobs_but_not_indefinitely_for_another_accounts(uid, expected_time):
    other = make_lease(uid, held_ids=CORES, start_time_ns=0)
    simulation, _ = run_shared_sweep(lambda now: [other] if now < 400 else [], trial_count=6)
    assert get_first_job_time(simulation) == expected_time


def test_a_gpu_is_handed_over_without_its_paused_trials():
    other = make_lease(gpus=Claim(GPUS, 1, 2))
    simulation, samples = run_shared_sweep(lambda now: [other] if 5 <= now < 30 else [], ("0", "0", "1", "1"))
    assert {job["worker"].split()[1] for job in simulation.jobs if 6 <= job["t"] < 30} == {"gpu0"}
    assert {job["worker"].split()[1] for job in simulation.jobs if job["t"] > 30} == {"gpu0", "gpu1"}
    assert "GPU-1" in samples[4][1] and "GPU-1" not in samples[20][1]


def test_two_accounts_use_a_single_gpu_together():
    other = make_lease(OTHER_UID, gpus=Claim(GPUS[:1], 1, 1), start_time_ns=0, held_ids=GPUS[:1])
    simulation, samples = run_shared_sweep(lambda _: [other], ("0",) * 4, 30)
    assert simulation.jobs[0]["t"] == 0 and get_max_job_count(samples, 0, 2000) == 2


@pytest.mark.slow
@pytest.mark.skipif(count_usable_cores() < 2, reason="needs two cores")
def test_two_real_sweeps_share_the_cores_until_one_is_killed(tmp_path, lease_directory):
    trial_code = f"""
        assert os.environ["LABSWEEP_LEASE_DIR"] != "{lease_directory}"
        time.sleep(0 if os.path.exists("{tmp_path}/finish") else 1)
    """
    task = write_task(tmp_path, make_faulty_task(trial_code))

    def start_sweep(name):
        arguments = task, "--trials", 60, "--out", f"runs/{name}", "--json", *LOCAL
        return start_cli(*arguments, env={"LOKY_MAX_CPU_COUNT": 2})

    def has_workers(name, worker_count, share=None):
        events = read_events(f"runs/{name}", "workers")
        return events and (len(events[-1]["workers"]), events[-1].get("share")) == (worker_count, share)

    with start_sweep("first") as first, start_sweep("second") as second:
        try:
            wait_until(lambda: has_workers("first", 1, "1 of 2 cores") and has_workers("second", 1, "1 of 2 cores"))
            assert run_cli("list", "runs", env={"COLUMNS": 200}).stdout.count("1 of 2 cores, 1 worker") == 2
            assert not any(str(tmp_path) in path.read_text() for path in lease_directory.iterdir())
            first.send_signal(signal.SIGKILL)
            wait_until(lambda: has_workers("second", 2))
            Path("finish").touch()
            result = wait_for_exit(second)
        finally:
            first.kill()
            second.kill()
    check_counter_sweep(json.loads(result.stdout), 60)
    assert f"'s sweep first (pid {first.pid})" in result.stderr and list(lease_directory.iterdir()) == []
