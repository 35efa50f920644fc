"""An Optuna objective as a task, and the import of a file that would run its own study."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeGuard

from sweeps.space.objective import Objective
from sweeps.tasks.task import UNKNOWN_LENGTH, Task
from sweeps.tasks.trial import Trial

DEFAULT_ATTRIBUTE = "objective"


@dataclass(frozen=True, kw_only=True, eq=False)
class OptunaTask(Task):
    """Calls `objective_function` with an `optuna.Trial`. The sweep sets the goal, and may rename the metric."""

    unit = "report"
    learns_space = True

    objective_function: Callable[[Any], Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "function", functools.partial(_run_objective, self.objective_function, self.objective))

    @classmethod
    def from_function(cls, function: Callable[[Any], Any]) -> Self:
        return cls(
            name=getattr(function, "__name__", DEFAULT_ATTRIBUTE).strip("<>"),
            function=function,
            objective_function=function,
            declared_space={},
            objective=Objective("value", "minimize"),
            epochs=UNKNOWN_LENGTH,
        )

    def get_goal(self, metric: str) -> None:
        return None

    def add_optional_parameters(self, names: Collection[str]) -> Task:
        """Accept any name, since the parameters are unknown until a trial runs."""
        return replace(self, declared_space=dict.fromkeys(sorted(names)) | dict(self.declared_space))

    def warm_up(self) -> None:
        importlib.import_module("sweeps.tasks.optuna_trial")


def is_objective_function(obj: object) -> TypeGuard[Callable[[Any], Any]]:
    return callable(obj) and not isinstance(obj, Task | type)


def _run_objective(function: Callable[[Any], Any], objective: Objective, trial: Trial) -> None:
    from sweeps.tasks.optuna_trial import OptunaTrial  # imports Optuna, which is slow

    OptunaTrial(trial, objective).run_objective(function)


class StudyStarted(BaseException):
    """Ends an import. It is not an Exception, so that the file does not catch it."""


@contextlib.contextmanager
def skip_own_study(is_defined: Callable[[], bool]) -> Iterator[None]:
    """Keep an imported file from running a study, and from creating or deleting a stored one.

    StudyStarted is raised by the first `Study.optimize` or `Study.ask` once `is_defined()`. A plain run calls the
    objective there, so everything that it needs exists, and the rest of the file depends on the study's results.
    """
    from unittest import mock

    import optuna

    from sweeps.system.optuna_output import suppress_optuna_output

    original_create, original_ask, is_importing = optuna.create_study, optuna.Study.ask, True

    def create_study(**arguments: Any) -> optuna.Study:  # `from optuna import create_study` outlives the import
        if is_importing:
            arguments["storage"] = None
        with suppress_optuna_output():
            return original_create(**arguments)

    def end_import(*_: Any, **__: Any) -> None:
        if is_defined():
            raise StudyStarted

    def ask_trial(*arguments: Any, **keywords: Any) -> optuna.Trial:
        end_import()
        return original_ask(*arguments, **keywords)

    functions: dict[str, Any] = {"create_study": create_study, "delete_study": lambda *_, **__: None}
    try:
        with (
            mock.patch.multiple(optuna, **functions),
            mock.patch.multiple(optuna.study, **functions),
            mock.patch.multiple(optuna.Study, optimize=end_import, ask=ask_trial),
        ):
            yield
    finally:
        is_importing = False
