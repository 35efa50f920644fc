"""Data with duplicates or imbalanced classes, on which a naive split or plain accuracy would overstate the score."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import sweeps
from labsweep.data_modules import uci_digits
from sweeps import Data
from sweeps.classification.chance_baseline import describe_chance_performance
from sweeps.classification.deduplication import find_duplicates
from sweeps.classification.metrics import compute_scores
from sweeps.storage.format_v1 import use_format
from sweeps.system.seeding import use_fixed_seeds


def make_images(count, seed=0):
    """Return images with both coarse and fine features, like photographs."""
    rng = np.random.RandomState(seed)

    def make_layer(side):
        return np.asarray(Image.fromarray(rng.randint(0, 256, (side, side, 3), np.uint8)).resize((32, 32)), float)

    return np.uint8([0.5 * make_layer(3) + 0.3 * make_layer(7) + 0.2 * make_layer(16) for _ in range(count)])


def encode_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=70)
    return Image.open(file)


def add_duplicates(images):
    """Return `images` five times: twice unchanged, then JPEG-encoded, downscaled and upscaled."""
    originals = [Image.fromarray(image) for image in images]
    resized = [image.resize((size, size)) for size in (20, 80) for image in originals]
    return np.stack([image.resize((32, 32)) for image in [*originals * 2, *map(encode_jpeg, originals), *resized]])


@pytest.mark.parametrize("count", [12, 300])
def test_only_duplicates_are_grouped(count):
    groups = find_duplicates([add_duplicates(make_images(count))])[1].reshape(5, count)
    assert (groups == groups[0]).all() and len(set(groups[0])) == count


def test_similar_digits_are_not_duplicates():
    data = uci_digits.load()
    assert sum(len(split.drop_duplicates()) for split in (data.train, data.val, data.test)) == 1797 and data.notes == []


class ShiftedDataset(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.roll(int(torch.randint(9, ())), 1), label


@pytest.mark.parametrize("layout", ["bytes", "floats", "channels last", "no channels", "random transforms"])
def test_automatic_splits_keep_duplicates_together(layout):
    images, labels = add_duplicates(make_images(30)), np.tile(np.arange(30) % 2, 5)
    floats = torch.tensor(images).permute(0, 3, 1, 2) / 64 - 2
    layouts = {
        "bytes": images,
        "floats": floats,
        "channels last": images / 255,
        "no channels": images @ [0.3, 0.6, 0.1],
    }
    data = Data.of((layouts[layout], labels) if layout in layouts else ShiftedDataset(floats, torch.tensor(labels)))
    assert [len(split) for split in (data.train, data.val, data.test)] == [100, 20, 30]
    assert np.unique(data.train.rows % 30, return_counts=True)[1].tolist() == [5] * 20
    assert data.notes == ["120 of 150 images are duplicates. Each stays in the split of its original."]


def test_leaked_images_in_user_splits_are_reported_and_not_scored():
    train, unseen, labels = make_images(20), make_images(7, seed=1), np.arange(20) % 2
    test = np.concatenate([add_duplicates(train[:3])[6:9], unseen])
    data = Data.of((train, labels), val=(train[:4], labels[:4]), test=(test, labels[:10]))
    np.testing.assert_array_equal(data.test.read_inputs(), unseen)
    assert not set(data.val.rows) & set(data.train.rows)
    assert data.notes[0].startswith(
        "4 of the 4 validation images also occur in training, so a validation split is held out"
    )
    assert data.notes[1] == "3 of the 10 test images also occur in training, and are excluded from the scores."


@pytest.mark.parametrize("shape", [(64,), (2, 50), (6, 6, 6)])
def test_equal_wide_rows_stay_in_one_split(shape):
    rows = np.random.RandomState(0).rand(50, *shape)
    data = Data.of((np.tile(rows, (4, *[1] * len(shape))), np.arange(200) % 2))
    assert set(np.unique(data.train.rows % 50, return_counts=True)[1]) == {4}


def test_narrow_tables_one_hot_tables_and_token_ids_are_split_by_row():
    ids, labels = np.tile(np.random.RandomState(0).randint(20, size=(50, 100)), (4, 1)), np.arange(200) % 2
    for rows in (ids[:, :12] / 2, np.eye(20)[ids[:, :8]].reshape(200, -1), ids):
        data = Data.of((rows, labels))
        with use_format(1):
            assert (data.test.rows.tolist(), data.notes) == (Data.of((rows, labels)).test.rows.tolist(), [])


def test_an_outlier_does_not_make_other_float_images_equal():
    images = make_images(40).astype(np.float32)
    images[0, 0, 0] = 1e9
    assert Data.of((images, np.arange(40) % 2)).notes == []


def make_frames(scenes, count, seed=0):
    """Return `count` frames of each scene, with sensor noise."""
    clean = np.repeat(scenes, count, axis=0)
    return (clean + np.random.RandomState(seed).normal(0, 2, clean.shape)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("scene_count", [1, 2])
def test_fixed_camera_frames_are_split_but_exact_duplicates_are_not(scene_count):
    frames = make_frames(make_images(scene_count, seed=1), 30 // scene_count)
    data = Data.of((np.concatenate([frames, frames, add_duplicates(make_images(30))]), [0] * 60 + [1] * 150))
    splits = (data.train, data.val, data.test)
    assert [np.bincount(split.labels).tolist() for split in splits] == [[38, 95], [10, 25], [12, 30]]
    assert sum(len(set(zip(split.labels, split.rows % 30, strict=True))) for split in splits) == 60
    assert data.notes[0].startswith("60 images are nearly")


def test_fixed_camera_frames_in_a_user_test_split_are_all_scored():
    train, test = ((make_frames(make_images(2), count, count), np.repeat([0, 1], count)) for count in (20, 6))
    np.testing.assert_array_equal(Data.of(train, test=test).test.read_inputs(), test[0])


def test_validation_has_every_class_when_the_training_split_is_small():
    train = make_frames(make_images(2), 10), np.repeat([0, 1], 10)
    data = Data.of(train, test=(make_images(80, seed=1), np.arange(80) % 2))
    assert data.val.labels.tolist() == [0, 0, 1, 1]


def test_class_whose_images_also_have_another_label_is_in_every_split():
    images = make_images(60)
    for start in range(0, 60, 12):
        data = Data.of((np.concatenate([images, images[start : start + 3]]), [0] * 60 + [1] * 3))
        assert [int(split.labels.sum()) for split in (data.train, data.val, data.test)] == [1, 1, 1]


@pytest.mark.parametrize("is_leaked", [np.arange(20) >= 2, np.arange(20) % 2 == 1], ids=["most", "a class"])
def test_split_that_is_too_small_without_leaks_is_held_out_from_training(is_leaked):
    train, labels = make_images(50), np.arange(50) % 2
    test = np.where(is_leaked[:, None, None, None], train[:20], make_images(20, seed=1))
    data = Data.of((train, labels), test=(test, labels[:20]))
    assert (np.bincount(data.test.labels).tolist(), len(data.train), data.is_test_from_train) == ([5, 5], 32, True)
    assert "so a test split is held out from the training images" in data.notes[0]


@pytest.mark.parametrize("rows", [make_images(30), np.arange(60.0).reshape(30, 2)], ids=["images", "table"])
def test_identical_test_and_validation_splits_are_reported(rows):
    labels = np.arange(30) % 2
    train, val, other = ((rows[start : start + 10], labels[:10]) for start in (0, 10, 20))
    (note,) = Data.of(train, val=val, test=(val[0][::-1], val[1][::-1])).notes
    assert note.startswith("10 of the 10 test examples also occur in validation")
    assert Data.of(train, val=val, test=other).notes == []


def test_class_missing_from_validation_is_reported():
    data = Data.of((make_images(22), [0, 1] * 10 + [2, 2]), classes=["a", "b", "rare"])
    assert data.notes == ["The validation split has no example of 'rare', so its scores cover only the others."]


def test_format_v1_splits_by_row_without_deduplication():
    pair = np.repeat(make_images(2), 5, axis=0), np.repeat([0, 1], 5)
    with use_format(1):
        data = Data.of(pair)
    assert (data.val.rows.tolist(), data.test.rows.tolist()) == ([3, 7], [2, 8])
    assert (data.load_format_v1, data.train.groups, data.notes) == (None, None, [])
    with use_format(2), pytest.raises(sweeps.InputError, match="Too little data"):
        Data.of(pair)


def test_data_converted_to_format_v1_has_the_same_random_transforms():
    def load_data(format):
        with use_fixed_seeds(), use_format(format):
            return Data.of(ShiftedDataset(torch.rand(20, 1, 9, 9), torch.arange(20) % 2))

    np.testing.assert_array_equal(load_data(2).load_format_v1().val.read_inputs(), load_data(1).val.read_inputs())


def test_duplicated_noise_is_reported_as_chance_level():
    task = sweeps.classifier(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 2)),
        data=(np.tile(make_images(100), (4, 1, 1, 1)), [0, 1] * 200),
    )
    summary = sweeps.debug(task, out="out")
    assert summary.trials[0].history[-1]["train_accuracy"] > 0.95 and summary.best.test["accuracy"] < 0.75
    assert "no better than predicting the majority class" in summary.notes[-1]
    assert summary.notes[-1].partition(":")[0] in Path("out/report.html").read_text()


def test_balanced_accuracy_is_the_mean_recall_of_the_classes_that_occur():
    scores = compute_scores(torch.eye(4)[[0, 0, 0, 0, 1, 3]], torch.tensor([0, 0, 0, 3, 3, 3]))
    assert (scores["accuracy"], scores["balanced_accuracy"]) == pytest.approx((4 / 6, 2 / 3))


def make_imbalanced_task(scale=1.0, gap=1.5):
    labels = np.arange(4000) % 20 == 0
    points = np.random.RandomState(0).normal(size=(4000, 1)) + gap * labels[:, None]
    return sweeps.classifier(lambda: nn.Linear(1, 2), data=(scale * points, labels), baseline={"lr": 0.03}, epochs=3)


def test_imbalanced_classes_use_balanced_accuracy_unless_overridden(capsys):
    balanced = sweeps.debug(make_imbalanced_task())
    assert (balanced.metric, balanced.best.test["balanced_accuracy"] > 0.72) == ("val_balanced_accuracy", True)
    assert "2,432 training examples of '0' against 128 of '1'" in capsys.readouterr().err and len(balanced.notes) == 1
    Path("metric.yaml").write_text("metric: {name: val_accuracy}")
    for options in ({"set": {"balance": "no"}}, {"space": "metric.yaml"}):
        plain = sweeps.debug(make_imbalanced_task(), **options)
        assert (plain.metric, plain.best.test["balanced_accuracy"] < 0.6) == ("val_accuracy", True)
        assert "the chance level is 0.95" in plain.notes[0]
        assert "cause: imbalanced classes, with 2,432" in plain.notes[0]


@pytest.mark.parametrize(("detected_count", "is_chance_level"), [(0, True), (1, True), (2, False), (3, False)])
def test_model_that_detects_the_minority_class_is_not_chance_level(detected_count, is_chance_level):
    data = Data.of((np.random.RandomState(0).normal(size=(500, 1)), np.arange(500) % 20 == 0))
    test = {"accuracy": 0.95 + detected_count / 100, "balanced_accuracy": 0.5 + detected_count / 10}
    assert bool(describe_chance_performance(test, data, is_balanced=False)) == is_chance_level


def test_unscaled_inputs_are_named_as_the_likely_cause():
    assert "The likely cause: unscaled inputs" in sweeps.debug(make_imbalanced_task(scale=1e4, gap=0)).notes[-1]
