"""Divides a machine or a cluster among sweeps. Each sweep computes the same division, so none coordinates."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sweeps.executors.resources import Capacity
from sweeps.system.leases import Claim, Lease


@dataclass(frozen=True)
class Share:
    core_ids: list[str]
    gpu_ids: list[str]


@dataclass(frozen=True)
class ClusterClaim:
    account: str
    worker_count: int
    cpus: float  # of each worker
    gpus: float


def divide_cluster(claims: Sequence[ClusterClaim], capacity: Capacity) -> list[int]:
    """Return the number of workers for each claim, given in order of arrival, by dominant resource fairness."""
    worker_counts = [0] * len(claims)
    free_cpus, free_gpus = capacity.cpu_count + 1e-6, capacity.gpu_count + 1e-6
    heap = [(0.0, index) for index in range(len(claims))]
    while heap:
        fraction, index = heapq.heappop(heap)
        claim = claims[index]
        if worker_counts[index] < claim.worker_count and 0 < claim.cpus <= free_cpus and claim.gpus <= free_gpus:
            worker_counts[index] += 1
            free_cpus, free_gpus = free_cpus - claim.cpus, free_gpus - claim.gpus
            fraction += max(claim.cpus / capacity.cpu_count, claim.gpus / max(1, capacity.gpu_count))
            heapq.heappush(heap, (fraction, index))
    return worker_counts


def divide_machine(leases: Sequence[Lease]) -> dict[Lease, Share]:
    """Return the share of each lease. A lease that gets only some of its GPUs claims cores in proportion."""
    leases = sorted(leases, key=lambda lease: (lease.start_time_ns, lease.uid, lease.pid))
    gpu_ids = _divide_ids([(lease.uid, lease.gpus) for lease in leases])
    core_claims = []
    for lease, ids in zip(leases, gpu_ids, strict=True):
        fraction = len(ids) / (lease.gpus.group_count * lease.gpus.group_size) if lease.gpus.group_count else 1
        core_claims.append((lease.uid, replace(lease.cores, group_count=math.ceil(fraction * lease.cores.group_count))))
    return dict(zip(leases, map(Share, _divide_ids(core_claims), gpu_ids), strict=True))


def _divide_ids(claims: Sequence[tuple[int, Claim]]) -> list[list[str]]:
    """Return the ids for each (uid, claim), given in order of arrival.

    The account with the fewest ids takes the next group, for its claim with the fewest. Once no group is free, an
    account that is below an equal part, or has nothing, uses groups together with other accounts. Thus no claim can
    starve another account, and a claim waits only if its own account has a share.
    """
    shares: list[list[str]] = [[] for _ in claims]
    claim_counts = Counter(each for _, claim in claims if claim.group_count for each in claim.ids)
    claimed_ids: dict[int, set[str]] = defaultdict(set)  # by uid
    assigned_ids: dict[int, set[str]] = defaultdict(set)
    claim_heaps: dict[int, list[tuple[int, int]]] = defaultdict(list)  # (id count, claim index), by uid
    holder_counts: Counter[str] = Counter()
    for index, (uid, claim) in enumerate(claims):
        if claim.group_count:
            claimed_ids[uid].update(claim.ids)
            claim_heaps[uid].append((0, index))

    def iter_groups(uid: int, claim: Claim) -> Iterator[tuple[str, ...]]:
        groups = _sort_groups(claim, claim_counts)
        yield from (group for group in groups if not any(holder_counts[each] for each in group))
        account_count = sum(not ids.isdisjoint(claim.ids) for ids in claimed_ids.values())
        assigned_count = len(assigned_ids[uid].intersection(claim.ids))
        for group in sorted(groups, key=lambda group: sum(holder_counts[each] for each in group)):
            is_entitled = not assigned_count or assigned_count + len(group) <= len(claim.ids) // account_count
            if is_entitled and assigned_ids[uid].isdisjoint(group):
                yield group
                assigned_count = len(assigned_ids[uid].intersection(claim.ids))

    group_iterators = [iter_groups(*entry) for entry in claims]
    account_heap = [(0, heap[0][1], uid) for uid, heap in claim_heaps.items()]
    while account_heap:
        _, first_index, uid = heapq.heappop(account_heap)
        _, index = heapq.heappop(claim_heaps[uid])
        if group := next(group_iterators[index], None):
            shares[index] += group
            assigned_ids[uid].update(group)
            holder_counts.update(group)
            if len(shares[index]) < claims[index][1].group_count * len(group):
                heapq.heappush(claim_heaps[uid], (len(shares[index]), index))
        if claim_heaps[uid]:
            heapq.heappush(account_heap, (len(assigned_ids[uid]), first_index, uid))
    return shares


def _sort_groups(claim: Claim, claim_counts: Mapping[str, int]) -> list[tuple[str, ...]]:
    """Return the claim's groups, starting with those that the fewest claims can use."""
    size = claim.group_size
    groups = (claim.ids[start : start + size] for start in range(0, len(claim.ids) - size + 1, size))
    return sorted(groups, key=lambda group: sum(claim_counts[each] for each in group))
