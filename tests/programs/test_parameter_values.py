"""Negative, accented and very many parameter values."""

import ast
import json
import subprocess
from pathlib import Path

import pytest
from support import LOCAL, ROOT, run_cli, run_cli_json, write_task

from sweeps.config.space_overrides import apply_sweep_file
from sweeps.config.sweep_file import SweepFile
from sweeps.space.parameters import Choice, Float, Int
from sweeps.space.space import Space

SWEEP_FILE = """
    command: [echo, "${args}"]
    metric: {name: loss, pattern: '--x=(\\S+)'}
    parameters:
      x: {min: 0.0, max: 1.0}
"""


@pytest.mark.parametrize("parameter", [Float(0, 1), Int(0, 1), Choice([0, 1])], ids=str)
def test_a_linear_range_accepts_a_negative_value(parameter):
    assert Space({"x": parameter}).pin_values({"x": "-1"}).get_baseline() == {"x": -1}


def test_add_and_resume_widen_a_range_below_zero(tmp_path):
    run_cli(write_task(tmp_path, SWEEP_FILE, "sweep.yaml"), "--trials", 1, "--out", "out", *LOCAL)
    run_cli("add", "out", "--set", "x=-5")
    wider = write_task(tmp_path, "parameters: {x: {min: -2.0, max: -1.0}}", "wider.yaml")
    _, added, sampled = run_cli_json("resume", "out", "--space", wider, "--trials", 3)["trials"]
    assert added["best_value"] == -5 and -2 <= sampled["best_value"] <= -1


def test_a_long_list_is_applied_without_comparing_every_pair_of_values():
    values = [index / 7 for index in range(30_000)]
    space = Space({"x": Choice(values, probabilities=[1] * len(values))})
    applied_space, _ = apply_sweep_file(SweepFile(parameters={"x": space.get_variants("x")[0]}), space, space)
    (parameter,) = applied_space.get_variants("x")
    assert [parameter.compute_quantile(parameter.compute_cdf(value)) for value in values] == values


def test_an_accented_parameter_is_passed_and_exported_under_an_ascii_locale(tmp_path):
    (file := tmp_path / "sweep.yaml").write_bytes((SWEEP_FILE + "      city: {value: Zürich}").encode())
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    run_cli(file, "--trials", 1, "--out", "out", *LOCAL, env=ascii_locale)
    assert json.loads(Path("out/best/config.json").read_bytes())["city"] == "Zürich"
    assert "--city=Zürich".encode() in Path("out/logs/trial-0.log").read_bytes()
    assert "--city=Zürich".encode() in subprocess.check_output(["out/best/command.sh"])


def uses_locale_encoding(call):
    name, keywords = ast.unparse(call.func), {keyword.arg for keyword in call.keywords}
    if "encoding" in keywords:
        return False
    if name.rpartition(".")[2] in ("open", "fdopen") and name not in (
        "os.open",
        "Image.open",
        "tarfile.open",
        "gzip.open",
    ):
        return not any("b" in str(node.value) for node in call.args if isinstance(node, ast.Constant))
    return name.endswith((".read_text", ".write_text")) or (name.startswith("subprocess.") and "text" in keywords)


def test_no_text_input_or_output_in_the_source_depends_on_the_locale():
    """Ruff's unspecified-encoding rule misses every path whose type it cannot infer, such as `directory / name`."""
    paths = [
        ROOT / "cli.py",
        *(path for top in ("sweeps", "models", "data_modules") for path in (ROOT / top).rglob("*.py")),
    ]
    assert [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and uses_locale_encoding(node)
    ] == []
