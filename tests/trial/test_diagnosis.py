"""The cause that is reported for an exception, and for a program that fails under a launcher."""

import subprocess
import sys

import pytest
from support import write_task

from sweeps.errors import ProgramError
from sweeps.trial.diagnosis import describe_failure

OUT_OF_MEMORY = "RuntimeError: CUDA driver error: out of memory"
SCRIPT = """
    import os, sys, time

    def train(rank):
        if rank == 0:
            time.sleep(60)
        if sys.argv[1] == "kill":
            os.kill(os.getpid(), 9)
        if sys.argv[1] == "usage":
            sys.exit("train.py: unrecognized arguments")
        raise RuntimeError("CUDA driver error: out of memory")

    def train_with_gloo():
        import torch
        torch.distributed.init_process_group("gloo")
        if torch.distributed.get_rank() == 0:
            torch.distributed.all_reduce(torch.ones(1))
        train(1)

    if "spawn" in sys.argv:
        import torch.multiprocessing
        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    elif "gloo" in sys.argv:
        from torch.distributed.elastic.multiprocessing.errors import record
        (record(train_with_gloo) if "record" in sys.argv else train_with_gloo)()
    else:
        train(int(os.environ.get("RANK", 1)))
"""
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
ACCELERATE = "-m accelerate.commands.launch --cpu --num_processes=1"


def format_traceback(exception_line, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>', exception_line]
    return [prefix + line for line in lines]


@pytest.mark.parametrize(
    ("message", "expected_cause"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "gpu_memory"),
        ("CUDA driver error: out of memory", "gpu_memory"),
        ("Triton Error [CUDA]: out of memory", "gpu_memory"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "gpu_memory"),
        ("cuFFT error: CUFFT_ALLOC_FAILED", "gpu_memory"),
        ("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'", "gpu_memory"),
        ("CUDA error: an illegal memory access was encountered", "gpu"),
        ("CUDA error: device-side assert triggered", None),
        ("the replay buffer is out of memory", None),
    ],
)
def test_a_message_has_one_cause_in_a_task_a_wrapped_exception_and_a_program(message, expected_cause):
    wrapper = ValueError("the step failed")
    wrapper.__cause__ = RuntimeError(message)
    program_error = ProgramError(1, "\n".join(format_traceback(f"RuntimeError: {message}")))
    for error in (RuntimeError(message), wrapper, program_error):
        assert describe_failure(error).cause == expected_cause


def test_interleaved_ranks_report_the_rank_that_did_not_merely_lose_its_peer():
    first = format_traceback("ValueError: bad width", "[rank1]: ")
    second = format_traceback("RuntimeError: Connection closed by peer", "[rank0]: ")
    error = ProgramError(1, "\n".join(line for pair in zip(first, second, strict=True) for line in pair))
    assert error.output == "\n".join(format_traceback("ValueError: bad width"))


def test_torchruns_own_crash_is_the_error_only_if_no_rank_has_one():
    launcher_lines = [line.replace("train.py", "torch/distributed/run.py") for line in format_traceback("KeyError: 1")]
    assert str(ProgramError(1, "\n".join(launcher_lines))).endswith("KeyError: 1")
    assert str(ProgramError(1, "\n".join(format_traceback(OUT_OF_MEMORY) + launcher_lines))).endswith(OUT_OF_MEMORY)


def test_a_failed_subprocess_without_a_traceback_is_itself_the_error():
    exception_line = "subprocess.CalledProcessError: Command 'git' returned non-zero exit status 128."
    error = ProgramError(1, "\n".join(["fatal: not a git repository", *format_traceback(exception_line)]))
    assert str(error).endswith(exception_line) and "not a git repository" in error.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_error", "expected_cause"),
    [
        (f"{TORCHRUN} train.py raise gloo", OUT_OF_MEMORY, "gpu_memory"),
        (f"{TORCHRUN} --tee=3 train.py raise gloo record", OUT_OF_MEMORY, "gpu_memory"),
        (f"{TORCHRUN} train.py kill gloo", "killed by signal 9", "transient"),
        (f"{TORCHRUN} train.py usage", "status 1: train.py: unrecognized arguments", None),
        (f"{ACCELERATE} train.py raise", OUT_OF_MEMORY, "gpu_memory"),
        (f"{ACCELERATE} train.py kill", "killed by signal 9", "transient"),
        ("train.py raise spawn", OUT_OF_MEMORY, "gpu_memory"),
        ("train.py kill spawn", "killed by signal 9", "transient"),
    ],
)
def test_a_real_launcher_does_not_hide_the_ranks_error(tmp_path, arguments, expected_error, expected_cause):
    if "accelerate" in arguments:
        pytest.importorskip("accelerate")
    write_task(tmp_path, SCRIPT, "train.py")
    command = [sys.executable, *arguments.split()]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)
    failure = describe_failure(ProgramError(result.returncode, result.stdout))
    assert expected_error in failure.error and failure.cause == expected_cause, result.stdout
    assert "ChildFailedError" not in failure.traceback
