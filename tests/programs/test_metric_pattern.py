"""The substring filter of `metric.pattern` skips only lines that cannot match."""

import random
import re

import pytest

from sweeps.programs.metric_pattern import MetricPattern, find_required_text

REQUIRED_TEXTS = {
    r"loss (\d+)": "loss ",
    r"^(?:val_)?loss[ =](\d\.?\d*)$": "loss",
    r"(?i)LOSS (\d+)": "",
    r"(?i:LOSS) (\d+)": " ",
    r"(?:loss|acc) (\d+)": " ",
    r"loss (0\.\d+)": "loss ",
    r"(\d+)(?!\s)": "",
}


@pytest.mark.parametrize("pattern", REQUIRED_TEXTS)
def test_the_values_equal_those_of_a_search_of_every_line(pattern):
    assert find_required_text(pattern) == REQUIRED_TEXTS[pattern]
    generator, pieces = random.Random(0), ["loss ", "val_", "loss=", "acc ", "7", " 0.5", "0.25", "x", "\n", "\n"]
    text = "".join(generator.choices(pieces, k=3000))
    expected = [float(match[1]) for line in text.split("\n") if (match := re.search(pattern, line))]
    assert expected and list(MetricPattern(pattern).find_values(text.encode())) == expected


def test_colours_redrawn_lines_and_non_finite_values():
    output = b"lo\x1b[1mss 1\nloss 2\rloss 3\rdone\nINFO loss Inf\nINFO loss\n"
    assert list(map(str, MetricPattern(r"loss ([\d.]+)").find_values(output))) == ["1.0", "3.0", "nan"]


@pytest.mark.parametrize(
    ("pattern", "output", "expected"),
    [
        (r"loss ([\d.]+)", b"loss nan\r\n", ["nan"]),
        (r"loss ([\d.]+)$", b"loss 2\r\nloss inf\r\n", ["2.0", "nan"]),
        (r"loss ([\d.]+)", b"loss 2\rloss nan\n", ["nan"]),
        (r"loss ([\d.]+)", b"loss 2\rloss nan\rdone\n", ["nan"]),
        (r"loss ([\d.]+)", b"loss nan\rloss 2\n", ["2.0"]),
        (r"loss (-?[\d.]+)", b"loss -inf\n", ["nan"]),
        (r"loss (\d+)", b"loss NaN\n", ["nan"]),
        (r"f1 [\d.]+ loss ([\d.]+)", b"f1 nan loss 0.0\nf1 nan loss 3\n", ["0.0", "3.0"]),
    ],
)
def test_the_last_matching_state_of_a_line_decides_whether_its_value_is_finite(pattern, output, expected):
    assert list(map(str, MetricPattern(pattern).find_values(output))) == expected
