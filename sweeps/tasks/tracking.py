"""What a trial needs to know about its sweep's W&B runs."""

from dataclasses import dataclass

DEFAULT_PROJECT = "labsweep"


@dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    """The defaults are for a trial that has no sweep directory, as in `sweep debug`."""

    sweep_id: str = "debug"
    mode: str = "auto"  # the value of --wandb
    project: str | None = None
    entity: str | None = None


def resolve_mode(requested_mode: str, client_mode: str | None) -> str:
    """Return `requested_mode`, unless it is "auto" and `client_mode`, from W&B's own settings, rules out online."""
    if requested_mode != "auto":
        return requested_mode
    return {"offline": "offline", "dryrun": "offline", "disabled": "off"}.get(client_mode or "", "auto")
