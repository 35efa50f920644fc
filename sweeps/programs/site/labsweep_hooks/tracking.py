"""Observes the records that the real W&B client sends to its service process.

The client has already converted every value to JSON and written every media file by then, whichever integration or
attached subprocess logged it.
"""

from __future__ import annotations

import functools
import gzip
import json
from collections.abc import Callable, Iterable
from typing import Any

from .connection import MonitorConnection
from .ranks import get_rank


def _decode_items(items: Iterable[Any]) -> list[Any]:
    return [[list(item.nested_key) or [item.key], json.loads(item.value_json)] for item in items]


def _decode_values(items: Iterable[Any]) -> dict[str, Any]:
    return {item.key: json.loads(item.value_json) for item in items}


def _describe_run(run: Any) -> dict[str, Any]:
    attributes = {"name": run.display_name, "group": run.run_group, "job_type": run.job_type, "notes": run.notes}
    return {"attributes": attributes, "tags": list(run.tags), "sweep_id": run.sweep_id}


def _describe_metric(metric: Any) -> dict[str, Any]:
    summary_kinds = [field.name for field, is_set in metric.summary.ListFields() if is_set]
    return {
        "name": metric.name or metric.glob_name,
        "step_metric": metric.step_metric or None,
        "step_sync": metric.options.step_sync or None,
        "hidden": metric.options.hidden or None,
        "summary": ",".join(summary_kinds) or None,
        "overwrite": metric._control.overwrite or None,
    }


def _describe_artifact(artifact: Any) -> dict[str, Any]:
    entries = [
        {name: getattr(entry, name) for name in ("path", "local_path", "ref", "digest", "size")}
        | {"extra": _decode_values(entry.extra)}
        for entry in artifact.manifest.contents
    ]
    if manifest_path := artifact.manifest.manifest_file_path:  # used for over 100,000 entries
        with gzip.open(manifest_path) as manifest_file:
            entries = list(map(json.loads, manifest_file))
    return {name: getattr(artifact, name) for name in ("name", "type", "description", "client_id")} | {
        "sequence_client_id": artifact.sequence_client_id,
        "metadata": json.loads(artifact.metadata or "{}"),
        "aliases": list(artifact.aliases),
        "tags": list(artifact.tags),
        "ttl_seconds": artifact.ttl_duration_seconds,
        "entries": entries,
    }


def convert_record(record: Any) -> dict[str, Any] | None:
    """Return the monitor's message for a `Record` of the client, or None if the record is not kept."""
    record_type = record.WhichOneof("record_type")
    if record_type == "request" and record.request.HasField("partial_history"):
        request = record.request.partial_history
        return {
            "type": "log",
            "values": _decode_values(request.item),
            "step": request.step.num if request.HasField("step") else None,
            "commit": request.action.flush if request.HasField("action") else None,
        }
    if record_type in ("summary", "config"):
        changes = getattr(record, record_type)
        removed_keys = [list(item.nested_key) or [item.key] for item in changes.remove]
        return {"type": record_type, "updates": _decode_items(changes.update), "removed_keys": removed_keys}
    if record_type == "run":
        return {"type": "run", **_describe_run(record.run), "config": _decode_values(record.run.config.update)}
    if record_type == "metric":
        return {"type": "define_metric", "definition": _describe_metric(record.metric)}
    if record_type == "files":
        return {"type": "files", "paths": [file.path for file in record.files.files]}
    if record_type == "artifact":
        return {"type": "artifact", "artifact": _describe_artifact(record.artifact)}
    if record_type == "exit":
        return {"type": "finish", "exit_code": record.exit.exit_code}
    return None


class RecordObserver:
    def __init__(self, connection: MonitorConnection) -> None:
        self._connection = connection
        self._ignored_run_ids: set[str] = set()  # of the runs that this process has started as a rank other than 0

    def send_message(self, run_id: str, message: dict[str, Any]) -> None:
        if run_id not in self._ignored_run_ids:
            self._connection.send_message(message | {"run_id": run_id})

    def install(self, wandb: Any) -> None:
        interface_class = wandb.sdk.interface.interface_sock.InterfaceSock
        interface_class._publish = self._observe_method(interface_class._publish, is_request=False)
        interface_class._deliver = self._observe_method(interface_class._deliver, is_request=True)

    def _observe_method(self, original: Callable[..., Any], *, is_request: bool) -> Callable[..., Any]:
        @functools.wraps(original)
        def send_record(interface: Any, record: Any, *arguments: Any, **options: Any) -> Any:
            result = original(interface, record, *arguments, **options)
            if message := convert_record(record):
                if is_request and message["type"] == "run":  # only `wandb.init` awaits a reply to this record
                    message["type"] = "start"
                    if get_rank():
                        self._ignored_run_ids.add(interface._stream_id)
                self.send_message(interface._stream_id, message)
            return result

        return send_record
