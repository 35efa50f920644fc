import codecs
import contextlib
import dataclasses
import math
import random
import re
import statistics
import textwrap
from pathlib import Path

import pytest

import sweeps
from sweeps import Choice, Float, InputError, Int
from sweeps.config.resolution import resolve_options
from sweeps.config.space_overrides import apply_sweep_file
from sweeps.config.sweep_file import read_sweep_file
from sweeps.config.validation import validate_options
from sweeps.search.rungs import Bracket
from sweeps.search.sampler import Sampler
from sweeps.space.space import Space
from sweeps.storage.codec import decode_space, encode_space
from sweeps.storage.state import Study
from sweeps.tasks.loader import FoundTask, find_task

TASK = sweeps.task(
    space={
        "lr": Float(1e-4, 0.1, log=True),
        "dropout": Float(0, 0.5),
        "batch": Choice([32, 64]),
        "optimizer": {"name": Choice(["adam", "sgd"]), "momentum": Float(0, 1)},
    },
    metric="accuracy",
    goal="maximize",
    epochs=27,
)(lambda trial: None)

FILE = """\
program: train.py
name: night
project: vision
method: random
run_cap: 12
metric: {name: accuracy}
early_terminate: {type: hyperband, min_iter: 2, eta: 2}
parameters:
  epochs: {value: 10}
  lr: {distribution: log_uniform_values, min: 1e-5, max: 1e-3}
  batch: {distribution: q_log_uniform_values, q: 8, min: 20, max: 256}
  optimizer:
    parameters:
      momentum:
        values: [0.8, 0.9]
        when: {optimizer.name: sgd}
"""


def resolve_file(content, task=None, **options):
    path = Path("sweep.yaml")
    path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    found_task = find_task(task) if task else FoundTask(task=TASK, name="task")
    return resolve_options(found_task, validate_options(options), read_sweep_file(path), "cpu")


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode(),
        codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(),
        FILE.encode("utf-16"),
        ("---\n" + FILE.replace("1e-3", "'1e-3'").replace("1e-5", "1.0E-5") + "\n\n").encode(),
    ],
)
def test_wandb_file_is_read_in_common_encodings(content, capsys):
    result = resolve_file(content)
    variants = result.space.variants
    assert variants["lr"][0].get_domain() == Float(1e-5, 1e-3, log=True).get_domain()
    assert variants["batch"][0].get_domain() == Int(24, 256, log=True, step=8).get_domain()
    assert variants["dropout"][0].get_domain() == Float(0, 0.5).get_domain()
    assert variants["optimizer.momentum"][0].conditions == {"optimizer.name": ["sgd"]}
    assert (result.trial_count, result.schedule.rungs, result.options.project) == (12, [2, 4, 8, 10], "vision")
    assert (result.sweep_file.method, result.sweep_file.name, result.found_task.task.objective.goal) == (
        "random",
        "night",
        "maximize",
    )
    assert result.sweep_file.program and capsys.readouterr().err == ""


def test_options_override_the_file():
    result = resolve_file(FILE, trials=3, epochs=4, set={"lr": "0.5"})
    assert (result.trial_count, result.schedule.rungs, result.space.get_baseline()["lr"]) == (3, [2, 4], 0.5)


def test_keys_have_wandb_semantics(capsys):
    result = resolve_file("""
        early_terminate: {type: hyperband, max_iter: 27, s: 2}
        parameters:
          lr: {distribution: log_uniform, min: -4, max: 0}
          dropout: {min: 0, max: 1}
    """)
    assert result.space.variants["lr"][0].get_domain() == Float(math.exp(-4), 1, log=True).get_domain()
    assert list(result.space.variants["dropout"][0].get_values()) == [0, 1]
    assert "integers only" in capsys.readouterr().err
    assert result.schedule.rungs == [3, 9, 27]


def test_a_grid_has_as_many_trials_as_points():
    result = resolve_file("method: grid\nparameters: {lr: {values: [0.1, 0.01, 1]}, batch: {values: [8, 16]}}")
    assert (result.trial_count, result.grid) == (6, ["lr", "batch"])


def test_overriding_the_schedule_adds_no_grid_parents_and_keeps_the_baseline():
    text = "parameters: {schedule: {values: [step, anneal]}}"
    assert resolve_file(f"method: grid\n{text}", "digits", model="cnn").trial_count == 2
    assert resolve_file(text, "digits").space.get_baseline()["schedule"] == "anneal"


def test_yes_and_no_are_booleans_unless_quoted_or_listed_by_the_task():
    Path("f.yaml").write_text("parameters: {n: {values: [yes, No, 'off', y, 2020-01-01, 1_000, 1e-3]}}")
    assert read_sweep_file(Path("f.yaml")).parameters["n"].values == [True, False, "off", "y", "2020-01-01", 1000, 1e-3]
    assert resolve_file("parameters: {average: {value: no}}", "digits").space.get_baseline()["average"] is False
    assert Choice(["no", "epoch"]).coerce_value(False) == "no"


def apply_parameters(text):
    Path("f.yaml").write_text(f"parameters: {{{text}}}")
    space = Space({"constant": "no", "listed": Choice(["yes", "no"]), "lr": Float(0, 1)})
    return apply_sweep_file(read_sweep_file(Path("f.yaml")), space, space)[0]


@pytest.mark.parametrize(("source", "parsed"), [("yes", "true"), ("null", "null"), ("1.10", "1.1"), ("010", "8")])
def test_string_that_yaml_parses_as_another_type_must_be_quoted(source, parsed):
    with pytest.raises(InputError, match=f"parameters.constant: .* as {parsed}. Put it in quotes"):
        apply_parameters(f"constant: {{values: [a, {source}]}}")
    assert apply_parameters(f"constant: {{values: [a, '{source}']}}").variants["constant"][0].values == ["a", source]


def test_condition_matches_yes_to_a_string_choice():
    space = apply_parameters("listed: {values: [yes, no]}, lr: {value: 0.5, when: {listed: yes}}")
    assert (
        space.pin_values({"listed": "yes"}).get_baseline()["lr"] == 0.5
        and "lr" not in space.pin_values({"listed": "no"}).variants
    )


@pytest.mark.parametrize(
    ("entry", "transform", "mean", "deviation"),
    [
        ("distribution: normal", float, 0, 1),
        ("distribution: normal, mu: 3, sigma: 0.5", float, 3, 0.5),
        ("distribution: q_normal, mu: 100, sigma: 20, q: 5", lambda x: x + 999 * (x % 5), 100, 20),
        ("distribution: log_normal, mu: -7, sigma: 2", math.log, -7, 2),
        ("distribution: q_log_normal, mu: 5, sigma: 0.5, q: 2", lambda x: math.log(x) + x % 2, 5, 0.5),
        ("distribution: beta, a: 2, b: 6", float, 0.25, 0.144),
        ("distribution: q_beta, a: 6, b: 2, q: 0.05", lambda x: x + abs(20 * x - round(20 * x)), 0.75, 0.144),
        ("distribution: inv_log_uniform, min: 2, max: 8", math.log, -5, 3**0.5),
        ("distribution: inv_log_uniform_values, min: 1e-6, max: 1", math.log10, -3, 3**0.5),
        ("values: [0, 1, 50], probabilities: [0.8, 0.2, 0]", float, 0.2, 0.4),
    ],
)
def test_distribution_has_wandb_moments_and_an_invertible_cdf(entry, transform, mean, deviation):
    space = decode_space(encode_space(resolve_file(f"parameters: {{lr: {{{entry}}}}}").space))
    samplers = (Sampler(space, method="random", grid=[], seed=seed, eta=3) for seed in range(250))
    samples = [sampler.suggest_params(Bracket(Study(TASK.objective, 1), [1]))["lr"] for sampler in samplers]
    assert statistics.mean(map(transform, samples)) == pytest.approx(mean, abs=0.2 * deviation)
    assert statistics.stdev(map(transform, samples)) == pytest.approx(deviation, rel=0.15)
    if (parameter := space.variants["lr"][0]).is_weighted:
        assert [parameter.compute_quantile(parameter.compute_cdf(x)) for x in samples[:20]] == pytest.approx(
            samples[:20]
        )


def test_service_keys_are_reported_in_one_message(capsys):
    text = "controller: {type: local}\ndocker_image_uri: a\nmetric: {name: accuracy, impute: worst, target: 0.9}"
    assert resolve_file(text).sweep_file.target == 0.9
    (message,) = capsys.readouterr().err.splitlines()
    assert "ignoring controller, docker_image_uri, metric.impute," in message


def test_metric_without_a_goal_is_minimized(capsys):
    assert resolve_file("metric: {name: error}").found_task.task.objective.goal == "minimize"
    assert "so it is minimized" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rule", "rungs"),
    [
        ("max_iter: 10, s: 2", [1, 3, 10]),
        ("min_iter: 4, eta: 2.5", [4, 10, 25, 27]),
        ("min_iter: 30", [27]),
        ("max_iter: 2, s: 2", [2]),
    ],
)
def test_early_terminate_sets_wandb_rungs_or_reports_none(rule, rungs, capsys):
    assert resolve_file(f"early_terminate: {{type: hyperband, {rule}}}").schedule.rungs == rungs
    assert ("yields no rung" in capsys.readouterr().err) == (len(rungs) == 1)


def test_a_range_keeps_the_tasks_conditions():
    space = resolve_file("parameters: {momentum: {value: 0.7}, width: {values: [8]}}", "digits").space
    assert "momentum" not in space.get_baseline()
    assert space.pin_values({"optimizer": "sgd"}).get_baseline()["momentum"] == 0.7
    assert "width" not in space.pin_values({"model": "softmax"}).variants


ALIAS_BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}]\n" for i in range(25)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "expected lines of `key: value`, but found nothing"),
        ("paramters: {}", "Did you mean 'parameters'"),
        ("method: bayesian", "method: .*Did you mean 'bayes'"),
        ("metric: {name: accuracy, goal: minimize}", "the task's is to maximize accuracy"),
        ("parameters: {lrr: {value: 1}}", "parameters.lrr: .*Did you mean 'lr'"),
        ("parameters: {lr: 0.1}", "parameters.lr: give it `value`"),
        ("parameters: {lr: {min: 0.1}}", "parameters.lr: `max` is missing"),
        ("parameters: {lr: {min: 0.1, max: 0.01}}", "parameters.lr: .*reversed"),
        ("parameters: {lr: {min: 0.1, max: '0,5'}}", "`max` must be a number"),
        ("parameters: {lr: {distribution: log_uniform_values, min: 0, max: 1}}", "parameters.lr: .*above zero"),
        ("parameters: {lr: {distribution: gamma}}", "parameters.lr: 'gamma' is not supported"),
        ("parameters: {lr: {distribution: normal, min: 0}}", "normal and `min`"),
        ("parameters: {lr: {distribution: normal, sigma: -1}}", "cannot be negative"),
        ("parameters: {lr: {distribution: beta, a: 0}}", "above zero"),
        ("parameters: {lr: {values: [1, 2], probabilities: [1]}}", "must be 2 numbers"),
        ("early_terminate: {min_iter: 1, eta: 1}", "eta must be above 1"),
        ("parameters: {lr: {value: 1, values: [1]}}", "keep one"),
        ("parameters: {lr: {value: 1, when: {batch: 7}}}", "but batch takes"),
        ("parameters: {batch: {min: 1.0, max: 9.0}}", "integers here"),
        ("parameters: {epochs: {values: [1, 2]}}", "early stopping decides"),
        ("parameters: {optimizer.name: {values: [adam, sdg]}}", "Did you mean 'sgd'"),
        ("method: grid\nparameters: {lr: {min: 0.1, max: 0.2}}", "a grid cannot cover 'lr'"),
        ("parameters:\n\tlr: 1", "line 2.*not tabs"),
        ("```yaml\nname: a\n```", "line 1.*Remove the backticks"),
        ("method:\xa0grid\nname: a", "Line 1 has a no-break space"),
        ("metric:\n\xa0\xa0name: a", r"'\\xa0\\xa0name' is not a known key"),
        ("name: a\nname: b", "line 2.*duplicate"),
        ("name: !!python/object/apply:print [1]", "line 1"),
        ("name: &a [*a]", "line 1: the alias"),
        (b"name: caf\xe9", "not YAML in UTF-8"),
        ("[" * 5000, "nested more than 30 deep"),
        ("#" * 2_000_001, "larger than 2,000,000 bytes"),
        (ALIAS_BOMB, "more than 100,000 values"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_invalid_file_error_gives_the_location(content, message):
    with pytest.raises(InputError, match=f"sweep.yaml: .*{message}"):
        resolve_file(content)


TOKENS = ["", "[", "{", ":", "&a ", "*a", "null", "-1", ".inf", "1e400", "[]", "{}", "true", "2020-13-01", "? ", "<<: "]
VALID_TOKENS = ["2", "8", "1e-4"]  # for some of the numbers


def test_mutated_file_gives_a_usable_space_or_an_input_error():
    rng = random.Random(0)
    accepted_count = 0
    for _ in range(400):
        parts = re.split(r"((?<=: )[\w.-]+|[\w.]+(?=:))", FILE)  # keys and scalar values have odd indices
        for index in rng.choices(range(1, len(parts), 2), k=rng.choice([1, 1, 2, 3])):
            parts[index] = rng.choice(TOKENS + VALID_TOKENS)
        with contextlib.suppress(InputError):
            assert resolve_file("".join(parts)).space.get_baseline()["lr"] is not None
            accepted_count += 1
    assert 10 <= accepted_count <= 390


def test_resolution_does_not_modify_the_sweep_file():
    Path("f.yaml").write_text(FILE + "  model: {values: [cnn]}")
    sweep_file = read_sweep_file(Path("f.yaml"))
    task = dataclasses.replace(TASK, declared_space={**TASK.declared_space, "model": Choice(["cnn", "mlp"])})
    resolved = resolve_options(FoundTask(task=task, name="task"), validate_options({"model": "mlp"}), sweep_file, "cpu")
    assert resolved.sweep_file.parameters.keys() == sweep_file.parameters.keys() - {"model", "epochs"}
    assert sweep_file == read_sweep_file(Path("f.yaml"))
