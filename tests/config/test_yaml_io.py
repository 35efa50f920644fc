from pathlib import Path

import pytest
import yaml

from sweeps.config.yaml_io import dump_yaml, read_yaml


def parse_text(text):
    Path("f.yaml").write_text(text)
    return read_yaml(Path("f.yaml"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[1e-3, 1E5, 2.5e3, -1_0e1, e3, =, 2020-01-01]", [0.001, 1e5, 2500.0, -100.0, "e3", "=", "2020-01-01"]),
        ('{\n\t"a":\t[1,\t2]\n}', {"a": [1, 2]}),
        ("[&a 1, *a, &a 2, *a]", [1, 1, 2, 2]),
        ("[&a {x: 1, y: 2}, {<<: *a, x: 3}]", [{"x": 1, "y": 2}, {"x": 3, "y": 2}]),
    ],
)
def test_wandb_dialect(text, expected):
    assert parse_text(text) == expected


def test_dumped_values_are_read_back_unchanged():
    document = {"strings": ["1e-3", "no", "010", "2020-01-01", "="], "others": [1e-5, 1e20, False, None]}
    assert parse_text(dump_yaml(document)) == yaml.safe_load(dump_yaml(document)) == document


def test_global_yaml_loader_is_not_modified():
    assert yaml.safe_load("1e-3") == "1e-3"
