"""Detection of cores, GPUs and memory, and their division among workers."""

import os
import platform
import types

import pynvml
import pytest
import torch
from support import write_task

from sweeps import InputError
from sweeps.executors.devices import Gpu, PeakMemoryHistory
from sweeps.executors.ray.bridge import compute_capacity
from sweeps.executors.resources import Capacity, allocate_resources, check_resource_request, get_usable_gpus
from sweeps.storage.config import RunConfig
from sweeps.system import gpus
from sweeps.system.memory import measure_host_memory
from sweeps.trial.gpu_probe import probe_gpu


def make_run_config(**options):
    return RunConfig(**{"trials": 40, "deadline": None, "keep": 1} | options)


@pytest.mark.parametrize(
    ("options", "capacity", "worker_count", "worker_gpus", "thread_count"),
    [
        ({}, Capacity(2, 0), 2, 0, 1),
        ({}, Capacity(256, 0), 10, 0, 25),
        ({"trials": 1}, Capacity(4, 0), 1, 0, 4),
        ({}, Capacity(16, 8), 16, 0.5, 1),
        ({"gpus": 2}, Capacity(64, 8), 8, 0.25, 1),
        ({"gpus": 2, "trials_per_gpu": 3}, Capacity(2, 2), 6, 0.3333, 1),
        ({"gpus": 0, "cpus": 3}, Capacity(8, 2), 3, 0, 1),
    ],
)
def test_workers_divide_the_capacity(options, capacity, worker_count, worker_gpus, thread_count):
    resources = allocate_resources(make_run_config(**options), capacity)
    assert (resources.worker_count, resources.gpus, resources.thread_count) == (worker_count, worker_gpus, thread_count)
    assert resources.worker_count * resources.cpus <= capacity.cpu_count


@pytest.fixture
def nvml(monkeypatch):
    """Mock NVML with three GPUs, the last of which has two MIG devices. A handle is the device's UUID."""

    def get_mig_handle(gpu, index):
        if gpu != "GPU-ccc" or index > 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"MIG-{index}"

    state = types.SimpleNamespace(driver=13_000, capability=(8, 0))
    used = {"GPU-aaa": 900, "GPU-bbb": 0, "MIG-0": 20, "MIG-1": 10}
    for name, function in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": ["GPU-aaa", "GPU-bbb", "GPU-ccc"].__getitem__,
        "DeviceGetMaxMigDeviceCount": lambda gpu: 7,
        "DeviceGetMigDeviceHandleByIndex": get_mig_handle,
        "DeviceGetUUID": str,
        "DeviceGetMigMode": lambda gpu: [int(gpu == "GPU-ccc")] * 2,
        "DeviceGetMemoryInfo": lambda handle: types.SimpleNamespace(free=1000 - used[handle]),
        "SystemGetCudaDriverVersion": lambda: state.driver,
        "DeviceGetCudaComputeCapability": lambda gpu: state.capability,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return state


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [
        (None, ["1", "MIG-1", "MIG-0", "0"]),
        ("0, 1", ["1", "0"]),
        ("GPU-aa,MIG-0,1", ["1", "MIG-0", "GPU-aa"]),
        ("0,7,1", ["0"]),
        ("", []),
        ("-1", []),
    ],
)
def test_visible_gpus_are_sorted_by_free_memory(nvml, monkeypatch, visible_devices, expected):
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert gpus.list_visible_gpus() == expected


@pytest.mark.parametrize(
    ("driver", "capability", "remedy"),
    [(12_040, (8, 0), "cu126"), (13_000, (7, 0), "cu126"), (13_000, (9, 0), "cu130"), (11_080, (8, 0), "Upgrade it")],
)
def test_error_for_unusable_gpus_names_the_torch_build(nvml, monkeypatch, driver, capability, remedy):
    nvml.driver, nvml.capability = driver, capability
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=f"cannot use this machine's GPUs.*{remedy}.*--gpus 0"):
        get_usable_gpus(make_run_config())
    assert get_usable_gpus(make_run_config(gpus=0)) == []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert get_usable_gpus(make_run_config(gpus=2)) == ["1", "MIG-1"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("CUDA error: no kernel image is available for execution on the device\nmore", "torch_build"),
        ("The NVIDIA driver on your system is too old (found version 11040).", "torch_build"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "gpu"),
        ("CUDA error: out of memory", "gpu_memory"),
    ],
)
def test_probe_reports_the_failure_cause(nvml, monkeypatch, message, cause):
    def raise_error(*_, **__):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_error)
    failure = probe_gpu().failure
    assert (failure.cause, "cu130" in failure.error) == (cause, cause == "torch_build")
    assert message[:40] in failure.error


def test_apple_gpu_is_not_counted(monkeypatch, capsys):
    apple_node = {"Alive": True, "Resources": {"CPU": 8, "GPU": 1, "accelerator_type:M2": 1}}
    nvidia_node = {"Alive": True, "Resources": {"CPU": 4, "GPU": 2, "accelerator_type:M60": 1}}
    assert compute_capacity([apple_node, nvidia_node]) == Capacity(12, 2, 2, 8, is_cluster=True)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert get_usable_gpus(make_run_config()) == [] and "Training is on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("listing", "directory", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
        ("4:memory:/docker/abc", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_cgroup_limit_bounds_host_memory(tmp_path, listing, directory, names):
    write_task(tmp_path, f"3:cpu,cpuacct:/\n{listing}\n", "proc/self/cgroup")
    for name, content in ((names[0], "1000\n"), (names[1], "700\n"), ("memory.stat", f"{names[2]} 50\n")):
        write_task(tmp_path, content, f"sys/fs/cgroup/{directory}/{name}")
    memory = measure_host_memory(root=tmp_path)
    assert (memory.free_bytes, memory.total_bytes) == (350, 1000)


def test_unresponsive_nvidia_driver_is_an_error_without_cpu_fallback(nvml, monkeypatch, tmp_path):
    def raise_version_mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", raise_version_mismatch)
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    assert get_usable_gpus(make_run_config()) == []
    (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match=r"driver does not respond.*--gpus 0"):
        get_usable_gpus(make_run_config())


@pytest.mark.parametrize(
    ("options", "capacity", "expected"),
    [
        ({"gpus_per_trial": 4}, Capacity(64, 10), (2, 4, 1)),
        ({"ranks": 2, "trials": 3}, Capacity(64, 8), (3, 2, 2)),
        ({"ranks": 2}, Capacity(5, 0), (2, 0, 2)),
        ({"ranks": 4}, Capacity(2, 0), (1, 0, 4)),
    ],
)
def test_worker_gets_the_gpus_and_ranks_of_one_trial(options, capacity, expected):
    resources = allocate_resources(make_run_config(**options), capacity)
    assert (resources.worker_count, resources.gpus, resources.rank_count) == expected


def test_gpus_of_one_trial_must_fit_on_one_node():
    with pytest.raises(InputError, match="at most 2 on one"):
        check_resource_request(make_run_config(gpus_per_trial=4), Capacity(64, 8, max_gpus_per_node=2))


@pytest.mark.parametrize("option", ["ranks", "gpus_per_trial"])
def test_a_multi_gpu_trial_gets_no_mig_device(nvml, monkeypatch, option):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert get_usable_gpus(make_run_config(**{option: 2})) == ["1", "0"]
    for gpu_ids in ("MIG-0,MIG-1", "0,MIG-1", "0,2"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu_ids)
        with pytest.raises(InputError, match=r"needs 2 whole GPUs.*NCCL does not support MIG"):
            get_usable_gpus(make_run_config(**{option: 2}))
        assert len(get_usable_gpus(make_run_config(**{option: 1}))) == 2


HOST_PID = 2**22 + 1  # above Linux's pid_max, so never a process of this namespace


@pytest.mark.parametrize(
    ("bytes_by_pid", "used_bytes", "expected_available", "expected_peak"),
    [
        ({HOST_PID + index: 15 for index in range(4)}, 60, 80, 15),
        ({1: 15} | {HOST_PID + index: 15 for index in range(3)}, 60, 80, 15),  # a host's id also exists here
        ({HOST_PID + index: 10 for index in range(4)} | {HOST_PID + 4: 30}, 70, 50, 30),  # beside another job
        ({HOST_PID + index: None for index in range(4)}, 60, 80, 60),
        ({}, 60, 80, 60),
        ({100 + index: 10 for index in range(4)} | {HOST_PID: 30}, 70, 50, 10),  # no namespace
    ],
)
def test_four_programs_never_give_more_available_memory_than_the_gpu_has(
    nvml, monkeypatch, bytes_by_pid, used_bytes, expected_available, expected_peak
):
    processes = [types.SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in bytes_by_pid.items()]
    memory_info = types.SimpleNamespace(used=used_bytes, free=80 - used_bytes, total=80)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: processes)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: memory_info)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    gpu = Gpu("gpu0", PeakMemoryHistory())
    for index in range(4):
        memory = gpus.get_process_gpu_memory({100 + index}, 0)
        gpu.record_memory(memory, index)
    assert (gpu.available_bytes, memory.peak_bytes) == (expected_available, expected_peak)


@pytest.mark.parametrize(
    ("environment", "expected_order"),
    [
        ({}, "PCI_BUS_ID"),
        ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, "PCI_BUS_ID"),
        ({"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_ID": "7"}, "PCI_BUS_ID"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, None),
    ],
)
def test_gpu_indices_from_nvml_or_slurm_use_the_pci_order(monkeypatch, environment, expected_order):
    monkeypatch.setattr(os, "environ", environment)
    assert gpus.get_device_order_variables().get("CUDA_DEVICE_ORDER") == expected_order
