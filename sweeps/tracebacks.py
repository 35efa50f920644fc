"""Finds the root cause of a failure in a program's output, which may mix several ranks and their launcher."""

import collections
import re
import signal
from dataclasses import dataclass

TRACEBACK_HEADING = "Traceback (most recent call last):"
CONTEXT_LINE_COUNT = 12  # of output that has no traceback
EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
# The first prefix is added by `torchrun --tee`, and the second by torch.distributed's excepthook.
RANK_PREFIX = re.compile(r"(?:\[default\d+\]:)?(?:\[rank\d+\]: ?)?")
# Launchers' log records, and the line between chained exceptions.
IGNORED_LINE = re.compile(r"[WE]\d{4} [\d:.]+ +\d+ \S*torch/|The above exception was the direct cause")
# An exception that only reports a child process's exit.
CHILD_EXIT_ERROR = re.compile(r"^[\w.]*\.(ChildFailedError|ProcessExitedException|CalledProcessError): ", re.MULTILINE)
CHILD_SIGNAL = re.compile(r"(?:exitcode +: -\d+ .*\(|terminated with signal |died with <Signals\.)(SIG[A-Z]+)")
# An exception that a rank raises because another rank has exited.
PEER_EXIT_ERROR = re.compile(
    r"Connection (?:closed|reset) by peer|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|DistNetworkError|SignalException"
)


@dataclass(frozen=True)
class RootCause:
    exit_status: int  # negative for a signal
    output: str
    summary: str  # one line of `output`


def find_root_cause(exit_status: int, output: str) -> RootCause:
    """Look through torchrun, `accelerate launch`, `torch.multiprocessing.spawn` and `subprocess.run(check=True)`."""
    launcher_output, is_launcher = "", False
    if child_exit := CHILD_EXIT_ERROR.search(output, _find_last_report(output)):
        start = max(0, output.rfind(TRACEBACK_HEADING, 0, child_exit.start()))
        output, launcher_output = output[:start], output[start:]
        is_launcher = child_exit[1] != "CalledProcessError" or "accelerate/commands/launch.py" in launcher_output
    lines = [line for line in output.strip().splitlines() if not IGNORED_LINE.match(line)]
    tracebacks = _split_tracebacks(lines)
    if primary_tracebacks := [text for text in tracebacks if not _is_secondary_error(text)]:
        output = primary_tracebacks[-1]
    else:
        # A launcher sends SIGTERM to the surviving ranks, and lists the first failure last.
        if signal_names := [name for name in CHILD_SIGNAL.findall(launcher_output) if name != "SIGTERM"]:
            exit_status = -getattr(signal, signal_names[-1], -exit_status)
        output = tracebacks[-1] if tracebacks else "\n".join(lines[-CONTEXT_LINE_COUNT:])
        if not is_launcher or not output.strip():
            output += f"\n{launcher_output}"
    return RootCause(exit_status, output.strip(), _summarize_output(output.strip()))


def _find_last_report(output: str) -> int:
    """Return the offset of the last traceback, other than one that torchrun quotes in its summary."""
    headings = re.finditer(rf"(?<!traceback : )(?<!  ){re.escape(TRACEBACK_HEADING)}", output)
    return max((heading.start() for heading in headings), default=0)


def _split_tracebacks(lines: list[str]) -> list[str]:
    """Return each traceback and its rank's subsequent output, without rank prefixes, in order of their first lines."""
    tracebacks: list[list[str]] = []
    lines_by_prefix: dict[str, list[str]] = collections.defaultdict(list)
    for line in lines:
        text = RANK_PREFIX.sub("", line, count=1)
        prefix = line.removesuffix(text).strip()
        if TRACEBACK_HEADING in text:
            lines_by_prefix[prefix] = [TRACEBACK_HEADING]
            tracebacks.append(lines_by_prefix[prefix])
        else:
            lines_by_prefix[prefix].append(text)
    return ["\n".join(traceback) for traceback in tracebacks]


def _is_secondary_error(traceback: str) -> bool:
    """Return whether a rank's exit may have caused it. torchrun itself crashes on a half-written error file."""
    return "torch/distributed/run.py" in traceback or bool(PEER_EXIT_ERROR.search(_summarize_output(traceback)))


def _summarize_output(output: str) -> str:
    return (EXCEPTION_LINE.findall(output) or output.splitlines() or ["it printed nothing"])[-1]
