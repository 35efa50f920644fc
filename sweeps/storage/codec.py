"""Maps events, configurations and spaces to and from JSON. The stored names in this module never change.

A field that a table does not list is stored under its Python name, so add it to the table before renaming it.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from sweeps.space.parameters import Choice, Constant, Float, Int, Parameter
from sweeps.space.space import Space
from sweeps.space.values import normalize_value
from sweeps.storage import events
from sweeps.storage.config import RunConfig, SweepConfig

# For each event: its stored name, and the stored key of each renamed field.
_EVENT_FORMATS: dict[type, tuple[str, dict[str, str]]] = {
    events.SweepCreated: ("created", {"config": "plan", "run_config": "terms"}),
    events.SweepResumed: (
        "resumed",
        {"run_config": "terms", "config_changes": "moved", "retried_trials": "retried", "retired_trials": "retired"},
    ),
    events.WorkersChanged: ("workers", {}),
    events.RungsLearned: ("rungs", {}),
    events.AxisChanged: ("axis", {}),
    events.WindowChanged: ("window", {}),
    events.UnitDetected: ("unit", {}),
    events.ModeChanged: ("mode", {}),
    events.TrialQueued: ("queued", {"source_trial": "repeats"}),
    events.JobStarted: ("leg", {"is_baseline": "baseline", "request_id": "queued"}),
    events.TrialDescribed: ("described", {}),
    events.SpaceLearned: ("space", {}),
    events.TrialProgressed: (
        "progress",
        {
            "has_checkpoint": "resumable",
            "has_weights": "weights",
            "weights_ambiguity": "doubt",
            "no_checkpoint_reason": "unsaved",
            "model_input": "input",
            "example_outcomes": "outcomes",
        },
    ),
    events.BestTrialExported: ("exported", {"test_scores": "test", "test_intervals": "intervals"}),
    events.ConfirmationStarted: ("confirming", {"seed_count": "seeds"}),
    events.ConfirmationFinished: ("confirmed", {"finalists": "results"}),
    events.SweepFinished: ("finished", {}),
    events.SweepStopped: ("stopped", {}),
}
_EVENT_TYPES = {name: event_type for event_type, (name, _) in _EVENT_FORMATS.items()}
_CONFIG_KEYS = {
    "entry_point": "registered",
    "task_file": "file",
    "task_attribute": "attribute",
    "source_digests": "code",
    "working_directory": "workdir",
    "initial_weights_name": "init",
    "warm_start_configs": "earlier",
    "defining_options": "typed",
    "is_confirmation": "confirms",
    "all_data_epochs": "all_data_until",
}
_CONFIG_FIELDS = {key: name for name, key in _CONFIG_KEYS.items()}
_PARAMETER_TYPES: dict[str, type[Parameter]] = {"Float": Float, "Int": Int, "Choice": Choice, "Constant": Constant}


def _rename_keys(mapping: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in mapping.items()}


@functools.cache
def _get_fields(event_type: type) -> list[tuple[str, str, Any]]:
    """Return the Python name, the stored key and the default of each field."""
    keys = _EVENT_FORMATS[event_type][1]
    return [
        (
            field.name,
            keys.get(field.name, field.name),
            factory() if callable(factory := field.default_factory) else field.default,
        )
        for field in dataclasses.fields(event_type)
    ]


def encode_event(event: events.Event) -> dict[str, Any]:
    """Return the journal record of `event`, without the fields that have their default value."""
    event_type: type = type(event)
    record: dict[str, Any] = {"event": _EVENT_FORMATS[event_type][0]}
    record |= {
        key: value for name, key, default in _get_fields(event_type) if (value := getattr(event, name)) != default
    }
    if isinstance(event, events.SweepCreated):
        record["plan"] = _rename_keys(vars(event.config), _CONFIG_KEYS)
    if isinstance(event, events.SweepResumed):
        record["moved"] = _rename_keys(event.config_changes, _CONFIG_KEYS)
    if isinstance(event, events.SweepCreated | events.SweepResumed):
        record["terms"] = vars(event.run_config)
    if isinstance(event, events.SweepFinished):
        record["importance"] = event.importance
    return record


def decode_event(record: Mapping[str, Any]) -> events.Event:
    """Return the event of a journal record. A malformed record raises LookupError or TypeError."""
    event_type = _EVENT_TYPES[record["event"]]
    fields = {name: record[key] for name, key, _ in _get_fields(event_type) if key in record}
    if "plan" in record:
        fields["config"] = SweepConfig(**_rename_keys(record["plan"], _CONFIG_FIELDS))
    if "moved" in record:
        fields["config_changes"] = _rename_keys(record["moved"], _CONFIG_FIELDS)
    if "terms" in record:
        fields["run_config"] = RunConfig(**record["terms"])
    if event_type is events.SweepFinished:
        fields["has_importance"] = "importance" in record
    return event_type(**fields)


def get_format_version(record: Mapping[str, Any]) -> int | None:
    """Return the format version in a journal's first record, which need not be decodable, or None for any other."""
    return record["plan"]["format"] if record["event"] == "created" else None


def encode_parameter(parameter: Parameter) -> dict[str, Any]:
    """Return the stored form of one variant."""
    required = ("low", "high", "log", "step") if isinstance(parameter, Float | Int) else ("values",)
    return {
        "type": type(parameter).__name__,
        **{key: getattr(parameter, key) for key in required},
        **{key: value for key in ("prior", "probabilities") if (value := getattr(parameter, key, None)) is not None},
        "when": parameter.conditions,
        "default": normalize_value(parameter.default),
    }


def encode_space(space: Space) -> dict[str, list[dict[str, Any]]]:
    """Return the stored form of `space`: the variants of each parameter."""
    return {name: list(map(encode_parameter, variants)) for name, variants in space.variants.items()}


def decode_space(stored: Mapping[str, list[dict[str, Any]]]) -> Space:
    """Return the space that `encode_space` gave `stored` for."""

    def decode_parameter(type: str, **arguments: Any) -> Parameter:
        return _PARAMETER_TYPES[type](**arguments)

    return Space({name: [decode_parameter(**variant) for variant in variants] for name, variants in stored.items()})
