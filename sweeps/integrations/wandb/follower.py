"""The child process that publishes a journal to W&B: `python -m sweeps.integrations.wandb.follower JSON_ARGUMENTS`.

It writes messages to standard output as JSON lines, and each of them also counts as a heartbeat. A line on standard
input, "finished" or "stopped", requests a shutdown. EOF on standard input means that the driver has exited.
"""

import json
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from sweeps.redaction import redact_text, register_secrets
from sweeps.storage.config import resolve_stored_path
from sweeps.storage.sweep_directory import SweepDirectory, format_command
from sweeps.system.processes import enable_subreaper, exit_with_descendants
from sweeps.tasks.tracking import DEFAULT_PROJECT, resolve_mode

# These identify a single run, so they must not apply to every trial.
SINGLE_RUN_VARIABLES = ("WANDB_RUN_ID", "WANDB_NAME", "WANDB_SWEEP_ID", "WANDB_RESUME", "WANDB_SERVICE")
POLL_INTERVAL_SECONDS = 0.2


def run_follower(
    sweep_directory: str, scratch_directory: str, mode: str, project: str | None, entity: str | None
) -> None:
    """Publish the sweep until the driver requests a shutdown. `mode` is a value of `--wandb`, or "sync"."""
    enable_subreaper()
    os.nice(5)
    message_pipe = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    message_lock = threading.Lock()
    shutdown_requested, sweep_finished = threading.Event(), threading.Event()
    client_output_path = Path(scratch_directory, "client-output.log")
    with client_output_path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    def send_message(**message: Any) -> None:
        with message_lock:
            message_pipe.write(json.dumps(message) + "\n")

    def read_commands() -> None:
        for line in sys.stdin:
            if line.strip() == "finished":
                sweep_finished.set()
            shutdown_requested.set()
        exit_with_descendants()

    threading.Thread(target=read_commands, daemon=True).start()
    for name in SINGLE_RUN_VARIABLES:
        os.environ.pop(name, None)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ |= {"WANDB_DATA_DIR": scratch_directory, "WANDB_CACHE_DIR": scratch_directory}
    import wandb

    from sweeps.integrations.wandb.publisher import Publisher
    from sweeps.integrations.wandb.runs import Destination
    from sweeps.integrations.wandb.settings import load_settings

    sweep = SweepDirectory(sweep_directory)
    sync_command = format_command("sync", sweep.path)  # before chdir, since it holds a relative path
    settings = load_settings(Path.cwd(), resolve_stored_path(sweep.config.working_directory, sweep.path))
    if (mode := resolve_mode(mode, settings.mode)) == "off":
        send_message(done=True)
        return
    os.chdir(sweep_directory)  # before W&B's service starts, since artifact files are added by relative path
    os.environ |= {"WANDB_DIR": scratch_directory, "WANDB_MODE": "offline" if mode == "offline" else "online"}
    settings.update_from_dict({"root_dir": scratch_directory, "mode": os.environ["WANDB_MODE"]})
    wandb.setup(settings)
    has_reported_error = False

    def append_log(text: str) -> None:
        if api_key := wandb.setup().settings.api_key:  # a key from `wandb login` is not in the environment
            register_secrets({api_key: "WANDB_API_KEY"})
        if text:
            with sweep.open_log("wandb.log") as log:
                log.write(text.encode(errors="backslashreplace"))

    def report_error(error: BaseException) -> None:
        nonlocal has_reported_error
        if not has_reported_error:
            append_log("".join(traceback.format_exception(error)))
        first_line = redact_text(str(error)).strip().partition("\n")[0]
        send_message(error=first_line[:200].rstrip(".") or type(error).__name__)
        has_reported_error = True

    try:
        is_online = mode != "offline" and wandb.login(prompt=False, verify=False)
    except wandb.Error as error:  # a malformed API key
        is_online = False
        report_error(error)
    if not is_online and mode in ("online", "sync"):
        send_message(error="you are not logged in; run `wandb login`, or set WANDB_API_KEY")
        if mode == "sync":
            return
    elif not is_online and not has_reported_error:
        send_message(info=f"logging offline; `{sync_command}` uploads it.")
    send_message(online=is_online)
    destination = Destination(
        mode="online" if is_online else "offline",
        project=project or settings.project or DEFAULT_PROJECT,
        entity=entity or settings.entity,
        scratch_directory=Path(scratch_directory),
    )
    publisher = Publisher(sweep, destination, send_message, report_error, skip_uploaded=mode != "sync")
    while not shutdown_requested.is_set():
        try:
            publisher.publish_changes(is_final=False)
        except Exception as error:
            report_error(error)
        shutdown_requested.wait(POLL_INTERVAL_SECONDS)
    try:
        publisher.flush_runs(is_finished=sweep_finished.is_set())
    except Exception as error:
        report_error(error)
    append_log(client_output_path.read_text(encoding="utf-8", errors="replace"))
    send_message(done=True)


if __name__ == "__main__":
    try:
        run_follower(**json.loads(sys.argv[1]))
    finally:
        exit_with_descendants()
