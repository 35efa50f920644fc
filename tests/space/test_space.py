import pytest

from sweeps import Choice, Float, InputError, Int
from sweeps.space.space import Space
from sweeps.storage.codec import decode_space, encode_space

SPACE = Space(
    {
        "momentum": Float(0.5, 0.9, when={"optimizer": "sgd"}),
        "optimizer": Choice(["adamw", "sgd"]),
        "lr": [
            Float(1e-4, 1e-2, log=True, when={"optimizer": "adamw"}),
            Float(0.01, 1, when={"optimizer": "sgd"}, default=0.1),
        ],
        "batch": Choice([32, 64]),
        "layers": Int(1, 3),
        "average": True,
        "label": "a",
    }
)


def test_baseline_uses_defaults_or_midpoints_and_omits_inactive_parameters():
    expected = {"optimizer": "adamw", "lr": 1e-3, "batch": 32, "layers": 2, "average": True, "label": "a"}
    assert SPACE.get_baseline() == pytest.approx(expected)
    assert SPACE.pin_values({"optimizer": "sgd"}).get_baseline()["lr"] == 0.1


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("lr", "1e-3", 0.001),
        ("lr", "5", 5.0),
        ("batch", "4", 4),
        ("batch", "1e2", 100),
        ("layers", "2.0", 2),
        ("average", "False", False),
        ("label", "007", "007"),
    ],
)
def test_pinned_value_is_coerced_and_may_be_out_of_range(name, text, value):
    pinned = SPACE.pin_values({name: text}).get_baseline()[name]
    assert (pinned, type(pinned)) == (value, type(value))


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"lrr": "1"}, "Did you mean 'lr'"),
        ({"lr": "fast"}, "Expected a finite number"),
        ({"lr": "nan"}, "Expected a finite number"),
        ({"lr": "-1"}, "not negative"),
        ({"layers": "1.5"}, "Expected an integer"),
        ({"batch": "true"}, "Expected an integer"),
        ({"optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"average": "maybe"}, "not one of its values"),
        ({"optimizer": "adamw", "momentum": "0"}, "applies only when optimizer is sgd"),
    ],
)
def test_invalid_pin_is_rejected(pins, message):
    with pytest.raises(InputError, match=message):
        SPACE.pin_values(pins)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Float(1, 0), "reversed"),
        (lambda: Float(0, 1, log=True), "above zero"),
        (lambda: Int(0.5, 2), "Expected an integer"),
        (lambda: Choice([]), "at least one"),
        (lambda: Choice("abc"), "list of values"),
        (lambda: Choice([print]), "Use names"),
        (lambda: Space({"a": [1, 2]}), r"sweeps.Choice\(\[1, 2\]\)"),
        (lambda: Space({"a": Int(1, 2, when={"b": 1})}), "not a parameter"),
        (lambda: Space({"a": Int(1, 2, when={"b": 1}), "b": Int(1, 2, when={"a": 1})}), "cycle"),
        (lambda: Space({"a": Choice(["x"]), "b": Int(1, 2, when={"a": "y"})}).check_conditions(), "but a takes: x"),
    ],
)
def test_invalid_space_is_rejected(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_stepped_values_are_rounded():
    assert list(Float(0, 0.3, step=0.1).get_values()) == [0, 0.1, 0.2, 0.3]
    assert Int(8, 30, step=8).get_nearest_value(31) == 24


def test_space_round_trips_through_the_codec():
    assert encode_space(decode_space(encode_space(SPACE))) == encode_space(SPACE)
    assert set(SPACE.get_searched_names()) == {"momentum", "optimizer", "lr", "batch", "layers"}
