"""The `sweep` command: argument parsing and dispatch. Each command imports its own modules, to keep `--help` fast."""

import atexit
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

try:
    import sweeps
    from sweeps import IS_LABSWEEP  # noqa: F401
    from sweeps.command_line.exit_status import ARGUMENTS, exit_on_error
    from sweeps.command_line.options import add_options
    from sweeps.config.options import expand_path
    from sweeps.system.openmp import get_wait_variables
except (ImportError, AttributeError):  # W&B's package of that name may fail to import with a current NumPy
    import importlib.metadata

    if not any(importlib.metadata.distributions(name="sweeps")):
        raise
    print(
        "Error: another package named `sweeps`, which `wandb[sweeps]` installs, has replaced labsweep's. "
        "labsweep does not need it. Run `pip uninstall sweeps`, then install labsweep again with --force-reinstall.",
        file=sys.stderr,
    )
    sys.exit(2)

if TYPE_CHECKING:
    from sweeps.command_line.output import Printer
    from sweeps.storage.sweep_directory import SweepDirectory

DIRECTORY = click.argument("sweep_directory", metavar="DIR")
TASK_FILE = click.option("--task", metavar="FILE", help="The path of the task's file, if it has moved.")
JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else.")
CSV = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
PORT = click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, any free one.")
DETACH = click.option("--detach", is_flag=True, help="Check the input, then run in the background.")


class SweepGroup(click.Group):
    """A command group that treats any other first argument as a task to sweep."""

    def invoke(self, ctx: click.Context) -> Any:
        with exit_on_error():  # not in main, because click would turn an interruption into a bare "Aborted!"
            return super().invoke(ctx)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in self.commands or args[0].startswith("-"):
            return super().resolve_command(ctx, args)
        if not set(args[0]) & set("./"):
            from sweeps.errors import suggest_name
            from sweeps.tasks.loader import list_registered_tasks

            if args[0] not in list_registered_tasks() and not Path(f"{args[0]}.py").is_file():
                hint = suggest_name(args[0], [*list_registered_tasks(), *self.commands])
                ctx.fail(f"There is no task or command '{args[0]}'. {hint}")
        return args[0], run, args


@click.group(
    cls=SweepGroup,
    subcommand_metavar="TASK|COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="labsweep")
def sweep() -> None:
    """Tune a PyTorch model: Optuna suggests, ASHA stops the weak trials, Ray Tune runs the rest.

    TASK is a W&B sweep file, path/to/file.py[:name], or one of cifar, fashion, logistic, digits and images.
    `sweep TASK --help` lists a sweep's options.

    \b
    Examples:
      sweep sweep.yaml
      sweep digits --trials 16
      sweep cifar --gpus 2 --trials 40
      sweep debug cifar --model lenet --set lr=1e-3
    """


def _create_printer(as_json: bool = False, as_csv: bool = False) -> "Printer":
    from sweeps.command_line.output import Printer

    return Printer(as_json, as_csv)


def _open_sweep(sweep_directory: str) -> "SweepDirectory":
    from sweeps.storage.sweep_directory import SweepDirectory

    return SweepDirectory(sweep_directory)


def _print_line(text: str) -> None:
    from sweeps.reporting.terminal import print_line

    print_line(text)


def _run_driver(function_name: str, target: str, as_json: bool, detach: bool, **options: Any) -> None:
    """Call `sweeps.<function_name>` and print its summary. It is looked up, and so imported, after the fork."""
    from sweeps.commands import background

    printer = _create_printer(as_json)
    release_parent = background.detach_process(printer.print_detached) if detach else None

    def on_start(sweep_directory: Path) -> None:
        if release_parent:
            printer.close_stream()
            release_parent(sweep_directory)

    printer.run_and_print(lambda: getattr(sweeps, function_name)(target, on_start=on_start, **options))


@click.command()
@click.argument("target", metavar="")  # the usage line already shows it as the command's name
@add_options("run")
@DETACH
@JSON
def run(target: str, **options: Any) -> None:
    """Sweep TASK's parameters, and export the best model.

    \b
    Examples:
      sweep cifar --gpus 2 --trials 40
      sweep train.py --space sweep.yaml --time 8h --detach
    """
    _run_driver("run", target, **options)


@sweep.command("all")
@add_options("all")
@JSON
def run_all(as_json: bool, **options: Any) -> None:
    """Sweep every lab model in turn, then show one leaderboard.

    --data is a directory that contains cifar/ and fashion/. Other options apply to each sweep.

    Example: sweep all --trials 8 --data ~/datasets
    """
    printer = _create_printer(as_json)
    from sweeps.commands.run_all import run_all_models

    root, summaries = run_all_models(**options)
    printer.print_leaderboard(root, summaries)
    if any(summary.state != "finished" for summary in summaries.values()):
        raise SystemExit(1)


@sweep.command()
@click.argument("target", metavar="TASK|DIR")
@click.option("--trial", type=int, metavar="N", help="Repeat this trial of the sweep in DIR.")
@add_options("debug")
@click.option("--pdb", "post_mortem", is_flag=True, help="Open the debugger at an exception.")
@JSON
def debug(target: str, as_json: bool, post_mortem: bool, **options: Any) -> None:
    """Run one trial in this process, without Ray or W&B.

    \b
    Examples:
      sweep debug cifar --model lenet --set lr=1e-3 --epochs 2
      sweep debug runs/night --trial 7 --pdb
    """
    from sweeps.command_line.post_mortem import print_full_tracebacks, redact_file_descriptors
    from sweeps.system.processes import kill_children

    # Unset flags are dropped, because --trial accepts only some of the options.
    options = {
        name: value for name, value in options.items() if not (value is None or value is False or value in ({}, ()))
    }
    atexit.register(kill_children)  # runs after the exit handlers that the trial registers
    printer = _create_printer(as_json)
    with redact_file_descriptors(), print_full_tracebacks(post_mortem):
        printer.run_and_print(lambda: sweeps.debug(target, **options))


@sweep.command()
@DIRECTORY
@add_options("resume")
@TASK_FILE
@DETACH
@JSON
def resume(sweep_directory: str, **options: Any) -> None:
    """Resume an interrupted sweep, or extend a finished one.

    Example: sweep resume runs/night --trials 60
    """
    _run_driver("resume", sweep_directory, **options)


@sweep.command()
@DIRECTORY
@add_options("add")
def add(sweep_directory: str, set: dict[str, str]) -> None:
    """Queue the best configuration so far, with your changes.

    Example: sweep add runs/night --set lr=3e-4
    """
    from sweeps.reporting.formatting import format_params
    from sweeps.storage.sweep_directory import format_command

    _print_line(f"Queued: {format_params(sweeps.add(sweep_directory, set=set))}")
    directory = _open_sweep(sweep_directory)
    if directory.state == "running" and not directory.pending_confirmation:
        _print_line("The next free worker takes it.")
    else:
        _print_line(f"To train it: {format_command('resume', directory.path)}")


@sweep.command()
@DIRECTORY
@add_options("confirm")
@TASK_FILE
@DETACH
@JSON
def confirm(sweep_directory: str, **options: Any) -> None:
    """Train the finalists and the baseline with new seeds; select the best mean.

    Example: sweep confirm runs/night --top 2 --seeds 5
    """
    _run_driver("confirm", sweep_directory, **options)


@sweep.command()
@DIRECTORY
@click.option("--trial", type=int, metavar="N", help="By default, the best trial.")
@click.option("--all-data", is_flag=True, help="Train on the validation data too. For the built-in loop.")
@add_options("retrain")
@TASK_FILE
@DETACH
@JSON
def retrain(sweep_directory: str, **options: Any) -> None:
    """Train one trial again, into a new directory.

    Example: sweep retrain runs/night --epochs 40 --all-data
    """
    _run_driver("retrain", sweep_directory, **options)


@sweep.command()
@click.argument("names", metavar="[TASK]...", nargs=-1)
def tasks(names: tuple[str, ...]) -> None:
    """Show each task and its search space.

    Example: sweep tasks cifar train.py
    """
    from sweeps.command_line.task_listing import print_tasks

    print_tasks(names)


@sweep.command("list")
@click.argument("root", default=".")
@JSON
def list_sweeps(root: str, as_json: bool) -> None:
    """List the sweeps in ROOT and up to three levels below it.

    Example: sweep list ~/runs
    """
    _create_printer(as_json).print_sweeps(expand_path(root))


@sweep.command()
@DIRECTORY
@click.option("--trial", type=int, metavar="N", help="Show one trial, with its log.")
@click.option("--follow", is_flag=True, help="Follow a running sweep until it ends.")
@add_options("show")
@CSV
@JSON
def show(sweep_directory: str, trial: int | None, follow: bool, require: Any, as_csv: bool, as_json: bool) -> None:
    """Show a sweep's results, also while it runs.

    Example: sweep show runs/night --trial 7
    """
    from sweeps.config.validation import validate_option
    from sweeps.reporting.live import follow_sweep
    from sweeps.reporting.summary import summarize_sweep

    directory = _open_sweep(sweep_directory)
    printer = _create_printer(as_json, as_csv)
    requirements = validate_option("require", require, "--require")
    if follow:
        follow_sweep(directory)
    directory.select_trials(requirements)
    if trial is None:
        printer.print_summary(summarize_sweep(directory), directory)
    else:
        printer.print_trial(directory, trial)


@sweep.command()
@click.argument("sweep_directories", metavar="DIR...", nargs=-1, required=True)
@JSON
def compare(sweep_directories: tuple[str, ...], as_json: bool) -> None:
    """Show several sweeps side by side.

    Example: sweep compare runs/monday runs/tuesday
    """
    _create_printer(as_json).print_comparison(list(map(_open_sweep, sweep_directories)))


@sweep.command()
@DIRECTORY
def stop(sweep_directory: str) -> None:
    """Stop a running sweep cleanly; it can be resumed.

    Example: sweep stop runs/night
    """
    from sweeps.commands import background
    from sweeps.storage.sweep_directory import format_command

    directory = _open_sweep(sweep_directory)
    message = "Stopped." if background.stop_sweep(directory) else f"It is not running; it is {directory.state}."
    if directory.state != "finished":
        message += f" To resume: {format_command('resume', directory.path)}"
    _print_line(message)


@sweep.command()
@DIRECTORY
def report(sweep_directory: str) -> None:
    """Write report.html, which opens with no network.

    Example: sweep report runs/night
    """
    from sweeps.reporting.report import write_report
    from sweeps.storage.sweep_directory import format_path

    _print_line(format_path(write_report(_open_sweep(sweep_directory))))


@sweep.command()
@click.argument("root", default=".")
@PORT
def serve(root: str, port: int) -> None:
    """Serve a page with every sweep in ROOT, with live reports, logs and stop buttons.

    It listens on this machine only. The first line of output is its URL, with a token that every request needs.

    Example: sweep serve ~/runs --port 8080
    """
    from sweeps.commands.serve import serve_sweeps

    serve_sweeps(expand_path(root), port, _print_line)


@sweep.command()
@DIRECTORY
@PORT
def dashboard(sweep_directory: str, port: int) -> None:
    """Serve optuna-dashboard for a sweep, on this machine only.

    Example: sweep dashboard runs/night --port 8080
    """
    from sweeps.reporting.dashboard import serve_dashboard

    serve_dashboard(_open_sweep(sweep_directory), port, lambda url: _print_line(f"Open {url} (Ctrl-C ends it)"))


@sweep.command()
@DIRECTORY
@add_options("sync")
def sync(sweep_directory: str, project: str | None, entity: str | None) -> None:
    """Upload a sweep to W&B. Running it again makes no duplicates.

    Example: sweep sync runs/night --project vision
    """
    from sweeps.integrations.tracker import sync_sweep

    _print_line(f"Trials on W&B: {sync_sweep(_open_sweep(sweep_directory), project, entity)}")


@sweep.command()
@DIRECTORY
@click.option("--trial", type=int, metavar="N", help="A kept trial. By default, the best trial.")
@click.option(
    "--format",
    type=click.Choice(["safetensors", "pth", "pt2", "onnx", "yaml"], case_sensitive=False),
    help="By default, the suffix of --to, or safetensors.",
)
@click.option("--to", metavar="PATH", help="A file or directory. By default, under DIR/exports.")
@add_options("export")
@TASK_FILE
def export(sweep_directory: str, **options: Any) -> None:
    """Write a trial's model, or its parameters as YAML.

    Example: sweep export runs/night --format onnx --to model.onnx
    """
    from sweeps.commands.export import export
    from sweeps.storage.sweep_directory import format_path

    _print_line(format_path(export(sweep_directory, **options)))


@sweep.command()
@click.argument("model")
@click.argument("images", metavar="IMAGE_OR_DIR...", nargs=-1, required=True)
@CSV
@JSON
def predict(model: str, images: tuple[str, ...], as_csv: bool, as_json: bool) -> None:
    """Classify images. MODEL is a sweep directory or an exported file.

    Example: sweep predict runs/night photos/ --csv
    """
    printer = _create_printer(as_json, as_csv)
    from sweeps.classification.predict import list_images, predict_images

    paths = list_images(images)
    printer.print_predictions(list(predict_images(sweeps.load(model), paths)))


@sweep.command()
@JSON
def doctor(as_json: bool) -> None:
    """Check what works on this machine: cores, GPUs, Ray, W&B, the cache and the extras.

    Example: sweep doctor
    """
    from labsweep.data_modules.cache import get_cache_directory
    from sweeps.commands.doctor import run_checks

    if not _create_printer(as_json).print_checks(run_checks(get_cache_directory())):
        raise SystemExit(1)


def _discard_stderr() -> None:
    """After `gc.freeze`, native extensions such as Triton print each uncollected object as a leak at exit."""
    if "torch" in sys.modules:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    # A fixed hash seed gives sets the same order in the driver, in trials and after a resume.
    if "PYTHONHASHSEED" not in os.environ and ARGUMENTS[-1:] != ["--help"]:
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    from sweeps.redaction import redact_output_and_errors  # after execve, which would import it twice

    os.environ |= get_wait_variables(os.environ)
    del sys.argv[1:]  # a task's own argparse would reject these arguments
    atexit.register(_discard_stderr)  # registered first, so it runs last
    with redact_output_and_errors():
        sweep(ARGUMENTS, prog_name="sweep")
