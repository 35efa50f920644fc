"""The sweep object on the W&B server. The server may reject or delete it, so no run depends on it."""

import re
import threading
import traceback
from collections.abc import Callable
from typing import Any

import wandb

from sweeps.integrations.wandb.runs import REQUEST_TIMEOUT_SECONDS, Destination
from sweeps.integrations.wandb.upload_log import UploadLog
from sweeps.space.parameters import Choice, Parameter, merge_variants
from sweeps.space.space import expand_dotted_names
from sweeps.storage.codec import decode_space
from sweeps.storage.sweep_directory import SweepDirectory

WAIT_TIMEOUT_SECONDS = 5  # how long runs wait for a request; the client retries a failing server for much longer


def _to_wandb_parameter(entry: list[Parameter] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(entry, dict):
        return {"parameters": {name: _to_wandb_parameter(child) for name, child in entry.items()}}
    parameter = merge_variants(entry)
    if isinstance(parameter, Choice) or parameter.low == parameter.high:
        return {"values": list(parameter.get_values() or ())}
    distribution = "log_uniform_values" if parameter.log else "int_uniform" if parameter.is_integer else "uniform"
    return {"distribution": distribution, "min": parameter.low, "max": parameter.high}


class NativeSweep:
    """A W&B sweep without an agent, so that W&B's own search stays idle. `id` is None until it exists."""

    def __init__(
        self, sweep: SweepDirectory, destination: Destination, upload_log: UploadLog, send_message: Callable[..., None]
    ) -> None:
        self._sweep = sweep
        self._destination = destination
        self._upload_log = upload_log
        self._send_message = send_message
        self._request_lock = threading.Lock()
        self.id = upload_log.entries.get("sweep")
        if not self._run_request(self._ensure_exists, self.id) and not self.id:
            send_message(info="the server has created no sweep page yet. Until it does, the runs are only grouped.")

    def _run_request[T](self, request: Callable[[T], None], argument: T) -> bool:
        """Return whether `request` finished in time. If not, it continues, and later requests queue behind it."""

        def run_locked() -> None:
            with self._request_lock:
                request(argument)

        thread = threading.Thread(target=run_locked, daemon=True)
        thread.start()
        thread.join(WAIT_TIMEOUT_SECONDS)
        return not thread.is_alive()

    def _ensure_exists(self, sweep_id: str | None) -> None:
        if sweep_id == self.id and (not sweep_id or self._is_deleted()):
            self.id = None  # runs must not use the deleted id while the request is pending
            self.id = self._create_sweep()

    def _is_deleted(self) -> bool:
        """Only "not found" counts: after any other error, creating a sweep could make a duplicate."""
        try:
            wandb.Api(timeout=REQUEST_TIMEOUT_SECONDS).sweep(self._get_path())
        except Exception as error:
            return bool(re.search(r"could not find|not found|http (404|410)", str(error), re.IGNORECASE))
        return False

    def _create_sweep(self) -> str | None:
        config = self._sweep.config
        if config.awaits_space:
            return None
        definition = {
            "name": config.name,
            **({"description": f"Constraints: {'; '.join(config.constraints)}"} if config.constraints else {}),
            "method": "bayes" if config.method == "bayes" else "random",
            **({"metric": {"name": f"best_{config.metric}", "goal": config.goal}} if config.metric else {}),
            **_to_wandb_parameter(expand_dotted_names(decode_space(config.space).variants)),
        }
        try:
            sweep_id = wandb.sweep(definition, entity=self._destination.entity, project=self._destination.project)
            self._upload_log.record_entry("sweep", sweep_id)
        except Exception:
            traceback.print_exc()
            self._send_message(info="the server created no sweep page, so runs are only grouped; see logs/wandb.log.")
            return None
        return sweep_id

    def _get_path(self) -> str:
        return f"{self._destination.entity}/{self._destination.project}/{self.id}"

    def create_if_missing(self) -> None:
        self._run_request(self._ensure_exists, None)

    def replace_if_deleted(self, sweep_id: str | None) -> None:
        """Create a new sweep if `sweep_id`, under which the server rejected a run, has been deleted."""
        if sweep_id:
            self._run_request(self._ensure_exists, sweep_id)

    def set_state(self, *, is_finished: bool) -> None:
        """Mark the sweep as finished or as running."""
        if self.id:
            self._run_request(self._send_state, is_finished)

    def _send_state(self, is_finished: bool) -> None:
        key = f"finished {self.id}"
        if self.id and is_finished != bool(self._upload_log.entries.get(key)):
            from wandb.cli import cli  # the client has no public function for this

            try:
                cli.sweep.main(["--stop" if is_finished else "--resume", self._get_path()], standalone_mode=False)
            except Exception:  # the state is cosmetic
                traceback.print_exc()
            else:
                self._upload_log.record_entry(key, "yes" if is_finished else "")
