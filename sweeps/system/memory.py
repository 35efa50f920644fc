"""Measures and releases this process's host and GPU memory."""

import contextlib
import ctypes
import functools
import platform
import resource
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

# mallopt parameters: the free memory retained, the heap's growth step, and the largest block taken from the heap.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
CUDA_CONTEXT_BYTES = 600 * 2**20  # an estimate of what torch's allocator does not count
COPIED_BYTES = 20 * 2**20  # an estimate of the fork server's pages that a trial has modified
# For cgroup v2 and v1: the mount, the files of the limit and the usage, and the cache that the usage includes.
CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@dataclass(frozen=True, kw_only=True)
class MemoryUsage:
    """The memory of a host or a GPU, and one process's part of it. Sent alone, it is a worker's heartbeat."""

    allocated_bytes: int
    peak_bytes: int
    free_bytes: int
    total_bytes: int


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_allocator() -> None:
    """Retain freed memory. By default glibc unmaps each step's activations, which slows a CNN by a tenth."""
    if glibc := _load_glibc():
        for setting, megabytes in ((M_TRIM_THRESHOLD, 256), (M_TOP_PAD, 64), (M_MMAP_THRESHOLD, 32)):
            glibc.mallopt(setting, megabytes * 2**20)


def _iter_cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield (free bytes, total bytes) for each cgroup limit on this process, such as a container's."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller in CGROUPS:
            mount, limit_file, usage_file, cache = CGROUPS[controller]
            for group in (cgroup := Path(path.lstrip("/")), *cgroup.parents):
                directory = root / "sys/fs/cgroup" / mount / group
                with contextlib.suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
                    limit, usage = (
                        int((directory / name).read_text(encoding="utf-8")) for name in (limit_file, usage_file)
                    )
                    counts = dict(map(str.split, (directory / "memory.stat").read_text(encoding="utf-8").splitlines()))
                    yield limit - usage + int(counts.get(cache, 0)), limit


def get_private_bytes() -> int:
    """Return the resident memory without mapped files, which the kernel can reclaim."""
    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def measure_host_memory(
    inherited_bytes: int | None = None, children: Iterable[psutil.Process] = (), root: Path = Path("/")
) -> MemoryUsage:
    """`inherited_bytes` is the result of `get_private_bytes` just after the fork. With None, the usage is 0."""
    machine = psutil.virtual_memory()
    free, total = map(min, zip((machine.available, machine.total), *_iter_cgroup_limits(root), strict=True))
    if inherited_bytes is None:
        return MemoryUsage(allocated_bytes=0, peak_bytes=0, free_bytes=free, total_bytes=total)
    allocated = max(0, get_private_bytes() - inherited_bytes) + COPIED_BYTES
    for child in children:
        with contextlib.suppress(psutil.Error):
            allocated += child.memory_full_info().uss
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return MemoryUsage(
        allocated_bytes=allocated,
        peak_bytes=allocated + max(0, max_rss - psutil.Process().memory_info().rss),
        free_bytes=free,
        total_bytes=total,
    )


def measure_gpu_memory() -> MemoryUsage | None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # the CUDA context is unusable after some errors
            free, total = torch.cuda.mem_get_info()
            allocated, peak = (
                CUDA_CONTEXT_BYTES + n for n in (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved())
            )
            return MemoryUsage(allocated_bytes=allocated, peak_bytes=peak, free_bytes=free, total_bytes=total)
    return None


def release_memory() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if glibc := _load_glibc():
        glibc.malloc_trim(0)


@contextlib.contextmanager
def raise_oom_score() -> Iterator[None]:
    """Make Linux kill this paused trial first if the host runs out of memory."""
    setting, previous = Path("/proc/self/oom_score_adj"), None
    with contextlib.suppress(OSError):
        previous = setting.read_text(encoding="utf-8")
        setting.write_text("1000", encoding="utf-8")
    yield
    with contextlib.suppress(OSError):
        setting.write_text(previous or "0", encoding="utf-8")
