"""Divides a Ray cluster among the sweeps on it. Runs in the bridge.

A sweep's lease is a placement group that reserves next to nothing, and whose name states its demand. Ray removes it
when the sweep's job ends, however that happens.
"""

import functools
import os
import re
import time
from collections.abc import Callable

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from sweeps.executors.fair_share import ClusterClaim, divide_cluster
from sweeps.executors.ray.autoscaling import has_autoscaler, read_status
from sweeps.executors.resources import Capacity, Resources
from sweeps.protocol.messages import WorkerLimit
from sweeps.system.leases import get_account_name

# The start time, the account, the number of workers, and each one's CPUs and GPUs.
LEASE_NAME = re.compile(r"labsweep (\d{1,20}) ([\w.@-]{1,60}) (\d{1,9}) (\d{1,6}\.\d{4}) (\d{1,6}\.\d{4})")


class ClusterLease:
    def __init__(self, resources: Resources, get_capacity: Callable[[], Capacity]) -> None:
        self._resources, self._get_capacity = resources, get_capacity
        self._start_time_ns = time.time_ns()
        self._account = re.sub(r"[^\w.@-]", "_", get_account_name(os.geteuid()))[:60]
        self._name = ""
        self._group: PlacementGroup | None = None

    @functools.cached_property
    def _has_autoscaler(self) -> bool:
        return has_autoscaler(read_status())

    def _publish_demand(self, worker_count: int) -> None:
        cpus, gpus = self._resources.cpus, self._resources.gpus
        name = f"labsweep {self._start_time_ns} {self._account} {worker_count} {cpus:.4f} {gpus:.4f}"
        if name != self._name:
            previous = self._group
            bundle = {f"node:{ray.util.get_node_ip_address()}": 0.001}
            self._name, self._group = name, placement_group([bundle], name=name)
            if previous:
                remove_placement_group(previous)

    def compute_limit(self, worker_count: int) -> WorkerLimit:
        """Publish a demand for `worker_count` workers, and return how many of them the other sweeps leave."""
        self._publish_demand(worker_count)
        claims = {}
        for group in placement_group_table().values():
            if group["state"] != "REMOVED" and (match := LEASE_NAME.fullmatch(group["name"])):
                claims[int(match[1])] = ClusterClaim(match[2], int(match[3]), float(match[4]), float(match[5]))
        claims.pop(self._start_time_ns, None)
        accounts = sorted({claim.account for claim in claims.values()})
        if not claims or self._has_autoscaler:  # which adds nodes only for pending requests
            return WorkerLimit(None, accounts)
        resources = self._resources
        claims[self._start_time_ns] = ClusterClaim(self._account, worker_count, resources.cpus, resources.gpus)
        start_times = sorted(claims)
        counts = divide_cluster([claims[start_time] for start_time in start_times], self._get_capacity())
        limit = max(1, counts[start_times.index(self._start_time_ns)])  # a pending worker is its position in the queue
        return WorkerLimit(limit if limit < worker_count else None, accounts)
