"""A sweep file's `command`, with its macros filled in as W&B's agent fills them. No shell ever reads it."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.credentials import is_secret
from sweeps.errors import InputError, suggest_name
from sweeps.space.macros import REPEAT_MACRO, SEED_MACRO, expand_macros
from sweeps.space.space import Params

DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
TRIAL_DIR = "${trial_dir}"  # W&B lacks this macro, SEED_MACRO and REPEAT_MACRO, which may occur inside a word
ENVIRONMENT_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")


def build_nested_config(params: Params, groups: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Turn the parameters in `groups` into nested dictionaries. Any other name keeps its dots."""
    config: dict[str, Any] = {}
    for name, value in params.items():
        *outer, leaf = groups.get(name, [name])
        functools.reduce(lambda branch, key: branch.setdefault(key, {}), outer, config)[leaf] = value
    return config


def find_command_secrets(command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Map to its variable each value that is passed under a credential's name, as in `--token=${envvar:ANY}`."""
    secrets = {}
    for previous_word, word in itertools.pairwise(["", *command]):
        for match in ENVIRONMENT_VARIABLE.finditer(word):
            option = re.search(r"([\w.-]+)(?:\s*[=:]\s*|\s+)[\"']?$", f"{previous_word} {word[: match.start()]}")
            if option and is_secret(option[1], value := environment.get(match[1], "").strip()):
                secrets[value] = match[1]
    return secrets


def _build_macros(params: Params, config: Mapping[str, Any]) -> dict[str, list[str]]:
    flags = [f"--{name}={value}" for name, value in config.items()]
    bare = {name: value for name, value in config.items() if value is not False}
    overrides = [f"{name}={value}" for name, value in params.items()]  # Hydra takes nested names dotted
    return {
        "args": flags,
        "args_no_equals": [word for name, value in config.items() for word in (f"--{name}", str(value))],
        "args_no_boolean_flags": [
            f"--{name}" if value is True else f"--{name}={value}" for name, value in bare.items()
        ],
        "args_no_hyphens": overrides,
        "args_append_hydra": [f"+{override}" for override in overrides],
        "args_override_hydra": [f"++{override}" for override in overrides],
        "args_json": [json.dumps(config)],
    }


def expand_command(
    command: Sequence[str],
    params: Params,
    config: Mapping[str, Any],
    *,
    program: str | None,
    interpreter: str,
    json_file: str,
    trial_dir: str,
    seed: int,
    repeat: int = 0,
    environment: Mapping[str, str],
) -> list[str]:
    """Return the program's arguments.

    Args:
        command: the words, with macros.
        params: the trial's parameters, by dotted name.
        config: the same, nested.
        program: the value of ${program}. Likewise `interpreter`, `trial_dir`, `seed` and `repeat`.
        json_file: the value of ${args_json_file}.
        environment: the values of ${envvar:NAME}.
    """
    macros = _build_macros(params, config) | {
        "env": ["env"] if re.match(r"\w+=|-", "".join(command[1:2])) else [],
        "interpreter": [interpreter],
        "args_json_file": [json_file],
    }
    macros |= {"program": [program]} if program else {}

    def get_variable(match: re.Match[str]) -> str:
        if match[1] not in environment:
            raise InputError(f"The command uses {match[0]}, but {match[1]} is not set. Export it first.")
        return environment[match[1]]

    words, inline_macros = [], {TRIAL_DIR: trial_dir, SEED_MACRO: str(seed), REPEAT_MACRO: str(repeat)}
    for word in command:
        if (macro := re.fullmatch(r"\$\{(\w+)\}", word)) and word not in inline_macros:
            if macro[1] not in macros:
                names = [*macros, *(name.strip("${}") for name in inline_macros)]
                hint = "Add `program:`." if macro[1] == "program" else suggest_name(macro[1], names)
                raise InputError(f"The command has the macro {word}, which has no value. {hint}")
            words += macros[macro[1]]
        else:
            words.append(ENVIRONMENT_VARIABLE.sub(get_variable, expand_macros(word, inline_macros)))
    return words
