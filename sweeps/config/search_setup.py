"""Construction of a sweep's scheduler and warm start from stored configurations."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeps.config.constraint_checks import decode_constrained_space
from sweeps.config.options import SAMPLER_CLASS_NAMES, SAMPLER_NAMES
from sweeps.config.sweep_file import add_error_location
from sweeps.errors import InputError
from sweeps.redaction import redact_text
from sweeps.search.rungs import learn_rung_epochs
from sweeps.space.space import Params, Space
from sweeps.storage.config import RunConfig, SweepConfig
from sweeps.storage.state import Study
from sweeps.storage.sweep_directory import SweepDirectory, format_path
from sweeps.tasks.task import UNKNOWN_LENGTH

if TYPE_CHECKING:
    from sweeps.search.scheduler import Scheduler


def get_sampler_name(stored_name: str) -> str:
    """Return the value of --sampler for `RunConfig.sampler`. An instance's class gives its own, or else "auto"."""
    names_by_class = {class_name: name for name, class_name in SAMPLER_CLASS_NAMES.items()}
    return stored_name if stored_name in SAMPLER_NAMES else names_by_class.get(stored_name, "auto")


def create_scheduler(study: Study, config: SweepConfig, run_config: RunConfig, algorithm: Any = None) -> "Scheduler":
    """Create the scheduler and the sampler that continue `study`. `algorithm` is the `sampler` option, if given."""
    from sweeps.search.sampler import Sampler  # imports Optuna, which is slow
    from sweeps.search.scheduler import Scheduler

    def learn_rungs(rungs: list[int], length: int) -> list[int] | None:
        known_rungs = rungs if rungs[-1] < UNKNOWN_LENGTH else None
        return learn_rung_epochs(known_rungs, length, config.first_rung, config.eta) if config.learns_length else None

    space = decode_constrained_space(config)
    sampler = Sampler(
        space,
        method=config.method,
        grid=config.grid,
        seed=config.seed,
        eta=config.eta,
        warm_start_configs=config.warm_start_configs,
        fixed_names=config.fixed_names,
        algorithm=get_sampler_name(run_config.sampler) if algorithm is None else algorithm,
    )
    has_baseline = space.has_baseline and (config.method != "grid" or config.has_grid_baseline)
    return Scheduler(
        study,
        sampler,
        rungs=config.rungs,
        trials=run_config.trials,
        baseline=space.get_baseline() if has_baseline and space.is_feasible(space.get_baseline()) else None,
        target=run_config.target,
        keep=run_config.keep,
        learn_rungs=learn_rungs,
        adapts_window=not config.is_confirmation,
        prunes_repeats=config.first_rung != UNKNOWN_LENGTH,
    )


def open_earlier_search(source: Path | str) -> tuple[str, SweepDirectory | list[Params]]:
    """Return the option's text for messages, with the sweep at `source` or the ranked configurations of its study."""
    option = f"--from {format_path(source) if isinstance(source, Path) else redact_text(source)}"
    if isinstance(source, Path) and not (source.is_file() or Path(str(source).partition("#")[0]).is_file()):
        return option, SweepDirectory(source)
    from sweeps.config.optuna_storage import read_ranked_configs

    with add_error_location(option):
        return option, read_ranked_configs(str(source))


def load_warm_start_configs(option: str, earlier: SweepDirectory | list[Params], space: Space | None) -> list[Params]:
    """Return the configurations of `earlier`, best first, restricted to the names in `space` if that is known."""
    if isinstance(earlier, SweepDirectory):
        names, configs = set(earlier.config.space), []
        if earlier.study.rank_trials():
            configs = create_scheduler(earlier.study, earlier.config, earlier.run_config).get_warm_start_configs()
    else:
        names, configs = {name for params in earlier for name in params}, earlier
    if space and (names or configs) and names.isdisjoint(space.get_searched_names()):
        raise InputError(f"{option} has none of the parameters that this sweep searches.")
    if not configs:
        raise InputError(f"{option} has no valid result to learn from.")
    # Constant parameters are kept, since they select the variants of their children.
    return [
        {name: value for name, value in params.items() if not space or name in space.variants} for params in configs
    ]
