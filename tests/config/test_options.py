from pathlib import Path

import numpy as np
import pytest

from labsweep import cli
from sweeps import InputError
from sweeps.config.builders import encode_defining_options
from sweeps.config.options import Options
from sweeps.config.validation import validate_options


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("1H 30 min", 5400), ("1.5 hours", 5400), ("1:30:00", 5400), ("45", 45), (2.5, 2.5)],
)
def test_duration_is_converted_to_seconds(duration, seconds):
    assert validate_options({"time": duration}).time == seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "1:30"}, "such as 90s"),
        ({"time": "500ms"}, "such as 90s"),
        ({"time": "inf"}, "such as 90s"),
        ({"time": "\udcff"}, "such as 90s"),
        ({"trial_timeout": "0s"}, "--trial-timeout must be"),
        ({"trials": 0}, "--trials must be an integer from 1 to 1,000,000, but got 0"),
        ({"trials": True}, "--trials must be an integer"),
        ({"trials": 2.0}, "--trials must be an integer"),
        ({"seed": 2**63}, "--seed must be an integer"),
        ({"eta": 1}, "--eta must be"),
        ({"trails": 3}, "Did you mean 'trials'"),
        ({"retry_failed": True}, "not an option of run. It is an option of resume"),
        ({"wandb": "ofline"}, "Did you mean 'offline'"),
        ({"out": 3}, "--out must be a path"),
        ({"set": "lr=1"}, "--set must be a dictionary"),
        ({"early_stop": "never"}, "--early-stop must be True or False"),
        ({"require": ["size<1", "size"]}, "--require takes a name.*but got 'size'"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        validate_options(options)


def test_values_are_converted():
    options = validate_options({"out": "~/night/", "learn_from": "old", "trials": np.int64(3), "model": "\udcff.py"})
    assert (options.out, options.learn_from) == (Path.home() / "night", (Path("old").absolute(),))
    assert (options.trials, type(options.trials), options.model) == (3, int, "\udcff.py")


@pytest.mark.parametrize("command", ["run", "debug", "resume", "confirm", "retrain"])
def test_flag_defaults_equal_keyword_defaults(command):
    values = getattr(cli, command).make_context(command, ["x"]).params
    assert validate_options({name: values[name] for name in values.keys() & vars(Options())}, command) == Options()


def test_a_space_file_may_name_a_parent_that_only_the_task_declares():
    Path("f.yaml").write_text("parameters: {momentum: {values: [0.5], when: {optimizer: sgd}}}")
    assert '"when": {"optimizer": ["sgd"]}' in encode_defining_options(validate_options({"space": "f.yaml"}))["space"]


def test_defining_options_keep_their_stored_form():
    Path("f.yaml").write_text("parameters: {n: {min: 1, max: 2}}")
    options = validate_options({"epochs": 6, "set": {"width": 2}, "require": "size < 5", "space": "f.yaml", "gpus": 1})
    assert encode_defining_options(options) == {
        **dict.fromkeys(["model", "image_size", "seed", "repeats", "min_epochs", "eta", "ranks"], "null"),
        "epochs": "6",
        "pretrained": "false",
        "early_stop": "true",
        "set": '["width=2"]',
        "require": '["size<5"]',
        "where": "[]",
        "goal": "[]",
        "space": '{"n": [{"default": null, "high": 2, "log": false, "low": 1, "step": null, '
        '"type": "Int", "when": {}}]}',
    }
