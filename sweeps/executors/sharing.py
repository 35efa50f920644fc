"""Restricts a sweep's workers to its share of the machine. A running job is never interrupted."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from sweeps.executors.base import Executor
from sweeps.executors.devices import Gpu
from sweeps.executors.fair_share import Share, divide_machine
from sweeps.executors.resources import INITIAL_TRIALS_PER_GPU
from sweeps.executors.worker_pool import WorkerPool
from sweeps.storage.events import WorkersChanged
from sweeps.storage.recorder import Recorder
from sweeps.system.leases import MAX_NAME_LENGTH, Claim, Lease, LeaseFile, get_account_name

REFRESH_SECONDS = 0.5
MAX_REFRESH_FRACTION = 0.05  # of the driver's time, however many files the lease directory holds
HANDOVER_TIMEOUT_SECONDS = 300  # the longest that a new sweep waits for another account's jobs
NOTICE_SECONDS = 1  # for which the clock still runs, so that the terminal shows the notice
MAX_NAMED_SWEEPS = 3


class ShareController:
    """Publishes the sweep's lease, and enables as many of the pool's workers as its share allows.

    Args:
        gpu_uuids: By the ids that workers report, in the order in which workers are assigned to them.
        name: The name by which other sweeps refer to this one.
    """

    def __init__(
        self,
        lease_file: LeaseFile,
        executor: Executor,
        pool: WorkerPool,
        recorder: Recorder,
        *,
        gpu_uuids: Mapping[str, str],
        name: str,
    ) -> None:
        self._lease_file, self._executor, self._pool, self._recorder = lease_file, executor, pool, recorder
        self._resources = resources = executor.resources  # of the sweep when it is alone
        self._gpu_uuids = dict(list(gpu_uuids.items())[: resources.gpu_count])
        core_ids, gpus_per_group = lease_file.lease.cores.ids, max(1, int(resources.gpus))
        if resources.gpus:
            cores = Claim(core_ids, 1, math.ceil(resources.worker_count * resources.cpus))
        else:
            group_size = min(resources.rank_count, len(core_ids))
            cores = Claim(core_ids, group_size, resources.worker_count * resources.thread_count)
        gpus = Claim(tuple(self._gpu_uuids.values()), gpus_per_group, resources.gpu_count // gpus_per_group)
        lease_file.update_lease(name=name[:MAX_NAME_LENGTH], cores=cores, gpus=gpus)
        self._next_refresh_time = self._last_update_time = self._last_event_time = executor.now
        self._handover_deadline = executor.now + HANDOVER_TIMEOUT_SECONDS
        self._is_shared = self._is_waiting = False
        self._worker_names: list[str] = []
        self._last_event: WorkersChanged | None = None

    def update_share(self) -> None:
        """Call before each round of assigning jobs."""
        now = self._executor.now
        if self._is_waiting and self._last_update_time > self._last_event_time + NOTICE_SECONDS:
            self._recorder.excluded_seconds += now - self._last_update_time  # or --time would expire in the queue
        self._last_update_time = now
        if now >= self._next_refresh_time or (self._is_shared and self._worker_names != list(self._pool.workers)):
            start_time = time.thread_time()
            self._refresh_share()
            self._next_refresh_time = now + max(
                REFRESH_SECONDS, (time.thread_time() - start_time) / MAX_REFRESH_FRACTION
            )

    def _get_uuids(self, gpu: Gpu) -> list[str]:
        return [self._gpu_uuids[gpu_id] for gpu_id in gpu.gpu_id.split(",")]

    def _refresh_share(self) -> None:
        pool, lease = self._pool, self._lease_file.lease
        quarantined = {uuid for gpu in pool.gpus if gpu.quarantine_reason for uuid in self._get_uuids(gpu)}
        usable_uuids = tuple(uuid for uuid in self._gpu_uuids.values() if uuid not in quarantined)
        lease = replace(lease, gpus=replace(lease.gpus, ids=usable_uuids))
        others = [other for other in self._lease_file.read_other_leases() if other.cores.group_count]
        shares = divide_machine([*others, lease])
        share = shares.pop(lease)
        occupied_ids: set[str] = set()  # by jobs that started under an earlier share
        for other, other_share in shares.items():
            if other.uid == lease.uid or self._executor.now < self._handover_deadline:
                occupied_ids |= set(other.held_ids).difference(other_share.core_ids, other_share.gpu_ids)
        occupied_ids.difference_update(lease.held_ids)
        share = Share(*([each for each in ids if each not in occupied_ids] for ids in (share.core_ids, share.gpu_ids)))
        self._lease_file.update_lease(gpus=lease.gpus, held_ids=self._list_held_ids(share))
        if shares or self._is_shared:
            if self._worker_names != list(pool.workers):
                self._last_event = None  # the tuner has recorded every worker since
            self._is_shared, self._worker_names = bool(shares), list(pool.workers)
            self._restrict_workers(share, shares)
            self._record_share(share, shares)

    def _list_held_ids(self, share: Share) -> tuple[str, ...]:
        resources, lease, processes = self._resources, self._lease_file.lease, self._pool.processes.values()
        cores_per_thread = resources.cpus if resources.gpus else resources.rank_count
        used_count = math.ceil(sum(process.thread_count * cores_per_thread for process in processes if process.job))
        surplus_ids = sorted(set(lease.held_ids).intersection(lease.cores.ids).difference(share.core_ids))
        used_gpus = {process.owner.gpu for process in processes if process.state != "probing"}
        used_uuids = [uuid for gpu in used_gpus if gpu for uuid in self._get_uuids(gpu)]
        surplus_count = max(0, used_count - len(share.core_ids))
        return tuple(sorted({*share.core_ids, *surplus_ids[:surplus_count], *share.gpu_ids, *used_uuids}))

    def _restrict_workers(self, share: Share, other_shares: Mapping[Lease, Share]) -> None:
        resources, lease, workers = self._resources, self._lease_file.lease, self._pool.workers.values()
        if resources.gpus:
            gpu_group_count = len(share.gpu_ids) // lease.gpus.group_size
            device_limit = max(1, int(len(share.core_ids) / resources.cpus / max(1, gpu_group_count)))
            has_share = gpu_group_count > 0 or not lease.gpus.ids  # with every GPU quarantined, it awaits no sweep
        else:
            slot_count = len(share.core_ids) // lease.cores.group_size
            device_limit = min(resources.worker_count, slot_count)
            has_share, worker_count = slot_count > 0, max(1, device_limit)
            thread_count = max(1, slot_count // worker_count)
            self._executor.resources = replace(resources, worker_count=worker_count, thread_count=thread_count)
        self._is_waiting = not has_share and not any(process.job for process in self._pool.processes.values())
        # A sweep with disjoint cores is in another Slurm job or container, which has its own memory limit.
        core_ids = set(lease.cores.ids)
        uids = [other.uid for other in other_shares if other.held_ids and not core_ids.isdisjoint(other.cores.ids)]
        sweep_counts = Counter([lease.uid, *uids])
        for host in {worker.host for worker in workers}:
            host.share_fraction = has_share / len(sweep_counts) / sweep_counts[lease.uid]
        for gpu in {worker.gpu for worker in workers if worker.gpu}:
            uuids = set(self._get_uuids(gpu))
            other_uids = {other.uid for other, each in other_shares.items() if not uuids.isdisjoint(each.gpu_ids)}
            gpu.share_fraction = uuids.issubset(share.gpu_ids) / (1 + len(other_uids)) if other_shares else 1
        worker_counts: Counter[object] = Counter()
        for worker in workers:
            limit = device_limit
            if worker.gpu and (fraction := worker.gpu.share_fraction) < 1:
                limit = min(limit, math.ceil(fraction * INITIAL_TRIALS_PER_GPU))
            worker_counts[worker.device] += 1
            worker.is_enabled = not other_shares or worker_counts[worker.device] <= limit

    def _record_share(self, share: Share, other_shares: Mapping[Lease, Share]) -> None:
        lease, workers = self._lease_file.lease, self._pool.workers.values()
        claim, ids, unit = (
            (lease.gpus, share.gpu_ids, "GPU") if self._gpu_uuids else (lease.cores, share.core_ids, "core")
        )
        claimed_ids = {*claim.ids, *(lease.cores.ids if ids else ())}
        holders = [
            other
            for other, each in other_shares.items()
            if not claimed_ids.isdisjoint([*other.held_ids, *each.core_ids, *each.gpu_ids])
        ]
        notice = description = None
        if holders:
            names = [f"{get_account_name(other.uid)}'s sweep {other.name} (pid {other.pid})" for other in holders]
            if len(names) > MAX_NAMED_SWEEPS:
                names[MAX_NAMED_SWEEPS:] = [f"and {len(names) - MAX_NAMED_SWEEPS} more"]
            if ids:
                description = f"{len(ids)} of {len(claim.ids)} {unit}{'s' if len(claim.ids) > 1 else ''}"
                notice = f"Sharing this machine with {', '.join(names)}. This sweep has {description}."
            else:
                notice = f"Waiting for a {unit}, behind {', '.join(names)}."
        labels = [worker.label for worker in workers if worker.is_enabled]
        event = WorkersChanged(workers=labels, notice=notice, share=description)
        if event != self._last_event:
            self._recorder.record_event(event)
            self._last_event, self._last_event_time = event, self._executor.now
