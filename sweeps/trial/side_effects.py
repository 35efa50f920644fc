"""Observes what a training loop does beyond its own variables: the code that it runs, and the files that it uses.

`sys.monitoring` reports each function and call site once and is then disabled there, so the steady state of a loop runs
at full speed. An audit hook reports file operations. Neither changes what the loop's code does.
"""

import contextlib
import functools
import mmap
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from sweeps.tasks.sources import is_library
from sweeps.trial import libraries
from sweeps.trial.file_state import FileState

TOOL_ID = 4  # Python reserves 0, 1, 2 and 5
PATH_BUFFER_BYTES = 1024
LISTING_EVENTS = ("os.listdir", "os.scandir")
FILE_EVENTS = frozenset({"open", *LISTING_EVENTS, "os.rename", "os.remove", "os.mkdir", "os.truncate"})
STAT_FUNCTIONS = {("posix", "stat"), ("posix", "lstat"), ("posix", "access")}
NATIVE_WRITERS = {"PyTorchFileWriter", "serialize_file"}  # of torch.save and safetensors, which raise no audit event
NATIVE_READERS = {"PyTorchFileReader", "safe_open"}  # classes; a native function that is given a path may read it
INFRASTRUCTURE_MODULES = ("importlib.", "_frozen_importlib", "sweeps.trial.", "sweeps.programs.site.")
# The compiler, TensorBoard and the thread that feeds a queue call other libraries for their own purposes.
SERVICE_MODULES = (
    "multiprocessing.queues",
    "torch.utils.tensorboard",
    "torch._dynamo.convert_frame",
    "torch._inductor",
)
# Through these methods a trusted library calls an object that the user gave it.
DISPATCH_METHODS = {"__call__", "forward", "__getitem__", "__getitems__", "__iter__", "__next__"}

# On whose behalf code runs: the loop's, a trusted library's, or that of an import or of this package.
Origin = Literal["loop", "library", "infrastructure"]

_active_monitors: list["SideEffectMonitor"] = []


def _dispatch_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in FILE_EVENTS and _active_monitors:
        _active_monitors[-1].record_file_event(event, arguments, sys._getframe().f_back)


@functools.cache
def _install_hooks() -> None:
    """An audit hook cannot be removed, so one serves every monitor of the process."""
    sys.addaudithook(_dispatch_audit_event)
    sys.monitoring.use_tool_id(TOOL_ID, "labsweep")


def _get_module_name(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _walk_stack(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _resolve_path(value: Any) -> str | None:
    if isinstance(value, str | bytes | os.PathLike):
        with contextlib.suppress(OSError, ValueError, TypeError):  # the caller's own operation reports a bad path
            return os.path.realpath(os.fsdecode(value))
    return None


class SideEffectMonitor:
    def __init__(self, trial_directory: str | None, entry_code: types.CodeType) -> None:
        """`entry_code` is the code that calls the task's function."""
        self._files, self._entry_code = FileState(trial_directory), entry_code
        self._watch_function: Callable[[types.FrameType], None] | None = None
        self._opaque_modules: dict[str, None] = {}
        self._stale_path = mmap.mmap(-1, PATH_BUFFER_BYTES)  # shared with forked children, such as DataLoader workers

    def start(self) -> None:
        """A trial that has a checkpoint calls this before its set-up. Otherwise `begin_loop` does."""
        _install_hooks()
        _active_monitors[:] = [self]
        events = sys.monitoring.events
        sys.monitoring.register_callback(TOOL_ID, events.PY_START, self._on_function_start)
        sys.monitoring.register_callback(TOOL_ID, events.CALL, self._on_call)
        sys.monitoring.restart_events()
        sys.monitoring.set_events(TOOL_ID, events.CALL | (events.PY_START if self._watch_function else 0))

    def stop(self) -> None:
        self._watch_function = None
        if self in _active_monitors:
            _active_monitors.clear()
            sys.monitoring.set_events(TOOL_ID, sys.monitoring.events.NO_EVENTS)

    def begin_loop(self, manifest: Mapping[str, Any] | None, watch_function: Callable[[types.FrameType], None]) -> None:
        """`watch_function` gets the frame of each untrusted function that the loop calls, before its first line."""
        self.stop()
        self._record_stale_path(self._files.begin_loop(manifest))
        self._watch_function = watch_function
        self.start()

    def create_manifest(self) -> dict[str, Any]:
        return self._files.create_manifest()

    def find_opaque_state(self) -> list[str]:
        """Describe what the loop has used that may hold state, and that no digest covers."""
        modules = [f"any state behind its calls to {name}" for name in list(self._opaque_modules)]
        return modules + [f"the open file {path}" for path in self._files.find_open_state_files()]

    def get_restart_reason(self) -> str | None:
        """Return why the restored checkpoint has proved unusable, if it has."""
        if not self._stale_path[0]:
            return None
        path = self._stale_path[:].rstrip(b"\0").decode(errors="replace")
        return (
            f"it depends on the file {path}, which its checkpoint does not restore. "
            "Pass the state to trial.epochs(...), or keep it in trial.state"
        )

    def record_file_event(self, event: str, arguments: tuple[Any, ...], frame: types.FrameType | None) -> None:
        files = self._files
        flags = arguments[2] if event == "open" else 0
        is_read_only = (event == "open" or event in LISTING_EVENTS) and flags & os.O_ACCMODE == os.O_RDONLY
        subject = arguments[0]
        if event in LISTING_EVENTS and isinstance(subject, int | None):
            subject = os.curdir if subject is None else f"/proc/self/fd/{subject}"
        if (is_read_only and not files.tracks_reads) or not (path := _resolve_path(subject)):
            return
        if (origin := self._find_origin(frame)) == "infrastructure":
            return
        if event == "open":
            overwrites = bool(flags & (os.O_TRUNC | os.O_EXCL))
            is_readable = flags & os.O_ACCMODE != os.O_WRONLY and not overwrites
            if is_readable:
                self._record_stale_path(files.record_read(path))
            if not is_read_only:
                files.record_write(path, overwrites=overwrites, is_timed=not is_readable)
        elif is_read_only:
            if origin == "loop":  # a framework lists directories to number its logs and rotate its checkpoints
                self._record_stale_path(files.record_listing(path))
        else:
            if event == "os.rename" and (target := _resolve_path(arguments[1])):
                self._record_stale_path(files.record_read(path))
                files.record_write(target, overwrites=True)
            files.record_write(path, overwrites=event != "os.truncate")

    def _record_stale_path(self, path: str | None) -> None:
        if path and not self._stale_path[0]:
            encoded = os.fsencode(path)[:PATH_BUFFER_BYTES]
            self._stale_path[: len(encoded)] = encoded

    def _find_origin(self, start: types.FrameType | None) -> Origin:
        """The nearest frame that is the user's, an import's, this package's or a trusted library's decides."""
        for frame in _walk_stack(start):
            name = _get_module_name(frame)
            if frame.f_code is self._entry_code or not is_library(name):
                break
            if name.startswith(INFRASTRUCTURE_MODULES):
                return "infrastructure"
            if name.startswith(SERVICE_MODULES):
                return "library"
            is_transparent = libraries.is_standard_library(name) or name.startswith(("torch.", "sweeps."))
            is_transparent |= frame.f_code.co_name in DISPATCH_METHODS
            if libraries.is_trusted_library(name) and not is_transparent:
                return "library"
        return "loop"

    def _on_function_start(self, code: types.CodeType, offset: int) -> object:
        frame = sys._getframe(1)
        name = _get_module_name(frame)
        is_proxy = name in ("multiprocessing.managers", "shelve")  # their operators are not call sites
        if not self._watch_function or (libraries.is_trusted_library(name) and not is_proxy):
            return sys.monitoring.DISABLE
        if (origin := self._find_origin(frame.f_back)) == "infrastructure":
            return None  # the loop may call it later
        if origin == "loop" or not is_library(name):
            package_name = libraries.get_package_name(name)
            if is_proxy or (is_library(name) and libraries.has_native_code(package_name)):
                self._opaque_modules[package_name] = None
            else:
                self._watch_function(frame)
        return sys.monitoring.DISABLE

    def _on_call(self, code: types.CodeType, offset: int, function: Any, first_argument: Any) -> object:
        frame = sys._getframe(1)
        caller_name = _get_module_name(frame)
        if caller_name.startswith(("sweeps.", "importlib._bootstrap")):
            return sys.monitoring.DISABLE
        module_name, function_name = libraries.identify_callable(function)
        is_native = not isinstance(function, types.FunctionType | types.MethodType)
        if is_native and function_name in NATIVE_WRITERS:
            path = _resolve_path(first_argument) or _resolve_path(frame.f_locals.get("filename"))
            if path and self._find_origin(frame) != "infrastructure":
                self._files.record_write(path, overwrites=True)
            return None
        is_watched = self._watch_function and not libraries.is_trusted_library(caller_name)
        if is_watched and self._is_opaque(module_name, function_name, is_native) and self._find_origin(frame) == "loop":
            self._opaque_modules[libraries.get_package_name(module_name).lstrip("_") or function_name] = None
        is_stat = (module_name, function_name) in STAT_FUNCTIONS
        is_builtin = isinstance(function, types.BuiltinFunctionType)
        is_extension = is_builtin and not libraries.is_standard_library(module_name)
        may_read = is_extension or (is_native and function_name in NATIVE_READERS)
        reads_path = is_stat or (may_read and isinstance(first_argument, str | os.PathLike))
        if not self._files.tracks_reads or not reads_path:
            return sys.monitoring.DISABLE
        origin = self._find_origin(frame)
        if (origin == "loop" or (origin == "library" and not is_stat)) and (path := _resolve_path(first_argument)):
            self._record_stale_path(self._files.record_read(path))
        return None

    @staticmethod
    def _is_opaque(module_name: str, function_name: str, is_native: bool) -> bool:
        if libraries.is_trusted_library(module_name):
            return libraries.is_opaque_standard_function(module_name, function_name)
        return is_native and (not module_name or libraries.has_native_code(libraries.get_package_name(module_name)))
