"""`--where`: the expressions, their refusal, and the configurations that a constrained sweep starts."""

import itertools
from pathlib import Path

import pytest
from simulation import FaultyExecutor, Simulation
from support import LOCAL_OPTIONS

import sweeps
from sweeps import Choice, Float, InputError, Int
from sweeps.config.constraint_checks import check_constraints
from sweeps.space.constraints import Constraint
from sweeps.space.space import Space

PARAMS = {"a": 0.1, "b": 0.2, "n": 8, "net.hidden-size": 64, "lambda": 2, "kind": "a", "sizes": [3, 2], "wd": None}
SQUARE = {"x": Float(0, 1), "y": Float(0, 1)}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a + b <= 0.3", True),
        ("a + b < 0.3", False),
        ("0 < a < b < 1e-1", False),
        ("net.hidden-size % n == 0 and lambda ** 3 == n", True),
        ("kind == 'a' and kind not in ('b', 'n')", True),
        ("wd is None or wd < 1", True),
        ("sizes[0] > sizes[-1] and sum(sizes) == max(5, len(sizes)) and log2(n) == 3", True),
        ("(n if not a > 1 else 0) // 3 == 2", True),
        ("inactive > 1", True),
        ("inactive > 1 and n > 8", False),
        ("a / (n - 8) > 0", False),
        ("9 ** 9 ** 9 ** 9 > 0", False),
        ("(-n) ** 0.5 != 0", False),
        ("len(kind * 10 ** 12) > 0", False),
        ("'%9999999999d' % n != ''", False),
    ],
)
def test_an_expression_is_evaluated_within_limits(expression, expected):
    assert Constraint(expression, PARAMS).is_satisfied(PARAMS) is expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("open('file', 'w')", "unsupported syntax"),
        ("().__class__ == 1", "unsupported syntax"),
        ("[x for x in [1]] == 1", "unsupported syntax"),
        ("1 << 99999999999 > x", "unsupported syntax"),
        ("x.real > 0", "names 'x.real'"),
        ("xx < 1", "Did you mean 'x'"),
        ("x = 1", "not an expression"),
        ("", "not an expression"),
        ("-" * 900 + "x < 1", "nested operations"),
        ("x < 1 " * 200, "longer than 1,000"),
        ("x + y", "not true or false"),
        ("x < 'a'", "cannot be evaluated for x="),
        ("x + y > 2", r"No configuration satisfies 'x \+ y > 2'"),
        ("x == y", "No configuration satisfies"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_expression_is_refused(expression, message):
    with pytest.raises(InputError, match=message):
        check_constraints([expression], Space(SQUARE), ())


def run_simulation(space, expression, trials, algorithm="auto", **options):
    check_constraints([expression], Space(space), ())
    simulation = Simulation(trials, Space(space).with_constraints([expression]), epochs=1, **options)
    simulation.sampling["algorithm"] = algorithm
    study = simulation.run_sweep(FaultyExecutor(lambda params, epoch: -params["x"] - params["y"]))
    return [trial.params for trial in study.trials], simulation.reason


@pytest.mark.parametrize(("algorithm", "bound"), [("auto", 1), ("tpe", 1), ("nsga2", 1), ("random", 0.03)])
def test_rejected_configurations_cost_no_trials(algorithm, bound):
    configs, reason = run_simulation(SQUARE, f"x + y <= {bound}", 14, algorithm)
    assert (len(configs), reason) == (14, "trials")
    assert max(params["x"] + params["y"] for params in configs) <= bound


@pytest.mark.parametrize("options", [{}, {"method": "grid", "grid": ["x", "y"]}])
def test_a_discrete_space_gives_each_feasible_point_once(options):
    configs, reason = run_simulation({"x": Int(1, 6), "y": Int(1, 6)}, "x * y == 6", 20, **options)
    expected = [pair for pair in itertools.product(range(1, 7), repeat=2) if pair[0] * pair[1] == 6]
    assert (sorted((params["x"], params["y"]) for params in configs), reason) == (expected, "space")


def test_a_grid_skips_a_point_that_no_sampled_value_makes_feasible():
    space = {"x": Choice([2, 0, 3, 0.99]), "y": Float(0, 1)}
    configs, _ = run_simulation(space, "x + y <= 1", 9, method="grid", grid=["x"])
    assert [params["x"] for params in configs] == [0, 0.99]


@pytest.mark.slow
def test_constraints_of_the_file_and_the_option_hold_for_the_baseline_add_and_resume():
    Path("train.py").write_text("print('loss', 1)")
    text = """{program: train.py, metric: {pattern: 'loss (.+)'}, where: x < y,
        parameters: {x: {min: 1, max: 4, default: 3}, y: {min: 1, max: 4, default: 3}}}"""
    Path("sweep.yaml").write_text(text)
    with pytest.raises(InputError, match="No configuration satisfies 'x < y' and 'y < 2'"):
        sweeps.run("sweep.yaml", where="y < 2", out="out", **LOCAL_OPTIONS)

    def get_points(summary):
        return sorted((trial.params["x"], trial.params["y"]) for trial in summary.trials)

    assert get_points(sweeps.run("sweep.yaml", where="x + y == 5", out="out", **LOCAL_OPTIONS)) == [(1, 4), (2, 3)]
    with pytest.raises(InputError, match="violates the sweep's constraint 'x < y'"):
        sweeps.add("out", set={"x": 4, "y": 1})
    Path("sweep.yaml").write_text(text.replace("x < y", "x < 4"))
    assert get_points(sweeps.resume("out", trials=9)) == [(1, 4), (2, 3), (3, 2)]
