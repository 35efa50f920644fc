from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import write_task
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from trial_harness import SEED, get_epoch_metrics, read_last_weights, train_in_jobs

import sweeps
from labsweep.models import tasks
from sweeps import Data, InputError
from sweeps.classification import batch_loader
from sweeps.classification.batch_loader import BatchLoader, augment_images, to_float_images
from sweeps.classification.datasets import LazyDataset
from sweeps.classification.example_selection import ExampleSelector
from sweeps.classification.optimizers import _orthogonalize_filters
from sweeps.classification.predictor import Predictor
from sweeps.classification.recipe import RECIPE_SPACE, Recipe
from sweeps.classification.splits import Split
from sweeps.config.options import Options
from sweeps.config.resolution import resolve_options
from sweeps.config.sweep_file import SweepFile
from sweeps.executors import inline
from sweeps.tasks.loader import find_task
from sweeps.trial.loop import TrialLoop

CPU = torch.device("cpu")
RNG = np.random.RandomState(0)
POINTS, LABELS = RNG.normal(size=(103, 4)).astype(np.float32), np.arange(103) % 3
IMAGES = RNG.randint(0, 256, (103, 24, 24, 3), dtype=np.uint8)


def test_loop_matches_a_reference_implementation():
    task = sweeps.classifier(lambda: nn.Linear(4, 3), data=(POINTS, LABELS))
    pinned = {"optimizer": "sgd", "lr": 0.1, "schedule": "constant", "batch_size": 100, "average": False, "clip": 0.05}
    params, data = task.build_space("cpu").pin_values(pinned).get_baseline(), task.load_data()
    messages = train_in_jobs(task, params, [3], data)

    torch.manual_seed(SEED)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    (x, y), (val_x, val_y) = ((torch.tensor(s.read_inputs()), torch.tensor(s.labels)) for s in (data.train, data.val))
    for _, reported in get_epoch_metrics(messages):
        assert reported["train_loss"] == pytest.approx(nn.functional.cross_entropy(model(x), y).item(), rel=1e-5)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y, label_smoothing=0.05).backward()
        for weight in model.parameters():
            nn.utils.clip_grad_norm_(weight, 0.05)
        optimizer.step()
        assert reported["val_loss"] == pytest.approx(nn.functional.cross_entropy(model(val_x), val_y).item(), rel=1e-5)
        assert reported["val_accuracy"] == (model(val_x).argmax(1) == val_y).sum().item() / len(val_y)


def test_network_that_calls_view_trains():
    class ViewNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = nn.Conv2d(3, 2, 21), nn.Linear(32, 3)

        def forward(self, images):
            return self.fc(self.conv(images).view(-1, 32))

    task = sweeps.classifier(ViewNetwork, data=(IMAGES, LABELS), space={"augment": "flip"})
    messages = train_in_jobs(task, task.build_space("cpu").get_baseline(), [2], task.load_data())
    assert set(safetensors.torch.load(read_last_weights(messages))) == set(ViewNetwork().state_dict())


@pytest.mark.parametrize(
    ("schedule", "step_count", "first_epoch_steps", "expected"),
    [
        ("step", 8, 2, {3: 1, 4: 0.1, 6: 0.01}),
        ("anneal", 100, 10, {0: 0.1, 9: 1, 55: 0.5, 99: 1 / 90}),
        ("anneal", 2050, 100, {24: 0.5, 49: 1, 1050: 0.5}),
    ],
)
def test_lr_schedule(schedule, step_count, first_epoch_steps, expected):
    recipe = Recipe(schedule=schedule)
    factors = {step: recipe.compute_lr_factor(step, step_count, first_epoch_steps) for step in expected}
    assert factors == pytest.approx(expected)


def test_crop_schedule():
    assert [Recipe(first_crop=0.5).compute_crop_size(32, epoch, 10) for epoch in (1, 4, 8, 10)] == [16, 24, 32, 32]
    assert Recipe(first_crop=0.5).compute_crop_size(32, 1, 1) == 32


def test_first_share_grows_by_epoch_and_resumes_exactly():
    batch_sizes = []

    class CountingLinear(nn.Linear):
        def forward(self, inputs):
            if self.training:
                batch_sizes.append(len(inputs))
            return super().forward(inputs)

    data = Data.of((POINTS[:100], LABELS[:100]), val=(POINTS, LABELS), test=(POINTS, LABELS))
    task = sweeps.classifier(lambda: CountingLinear(4, 3), data=data, space={"first_share": 0.25, "batch_size": 5})
    params = task.build_space("cpu").get_baseline()
    train_in_jobs(task, params, [1], data, last_epoch=5)
    assert sum(batch_sizes) == 25
    uninterrupted = train_in_jobs(task, params, [5], data)
    assert sum(batch_sizes) == 25 + 25 + 50 + 70 + 90 + 100
    assert get_epoch_metrics(train_in_jobs(task, params, [1, 3, 5], data)) == get_epoch_metrics(uninterrupted)


def test_skip_easy_skips_only_easy_examples_and_keeps_them_in_train_metrics():
    torch.manual_seed(0)
    selector = ExampleSelector(torch.zeros(100, dtype=torch.long), Recipe(skip_easy=0.4, batch_size=10))
    logits = torch.stack([torch.arange(100) / 10 - 1.95, torch.zeros(100)], 1)  # the first 20 are misclassified
    assert len(selector.select_indices(2, 9)) == 100
    selector.record_logits(torch.arange(95), logits[:95])
    choices = [set(selector.select_indices(3, 9).tolist()) for _ in range(30)]
    assert {len(chosen) for chosen in choices} == {60}
    assert set.intersection(*choices) == {*range(35), *range(95, 100)}  # hard or unvisited
    assert set.union(*choices) == set(range(100))
    assert selector.compute_metrics()["train_accuracy"] == 75 / 95


def test_skip_easy_resumes_exactly():
    task = sweeps.classifier(lambda: nn.Linear(4, 3), data=(POINTS, LABELS), space={"skip_easy": 0.3, "batch_size": 5})
    params, data = task.build_space("cpu").get_baseline(), task.load_data()
    uninterrupted, resumed = (train_in_jobs(task, params, stops, data) for stops in ([5], [2, 3, 5]))
    assert get_epoch_metrics(uninterrupted) == get_epoch_metrics(resumed)


def test_optional_settings_work_for_a_user_model_with_float64_logits():
    class Float64Linear(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).double()

    task = sweeps.classifier(lambda: Float64Linear(4, 3), data=(POINTS, LABELS), epochs=3)
    best = sweeps.debug(task, set={"skip_easy": "0.3", "first_share": "0.5"}, out="out").best
    assert (best.params["skip_easy"], best.params["first_share"]) == (0.3, 0.5)
    assert sweeps.resume("out", task=task).state == "finished"


def test_repeated_trial_beyond_the_exported_epoch_has_no_test_score(tmp_path, monkeypatch):
    source = """
        import sweeps, torch
        points = torch.linspace(-1, 1, 200)[:, None]
        task = sweeps.classifier(lambda: torch.nn.Linear(1, 2), data=(points, points[:, 0] > 0), epochs=3)
    """
    Path("metric.yaml").write_text("metric: {name: train_loss}")

    def create_one_epoch_loop(task, job, *args, **kwargs):
        return TrialLoop(task, replace(job, stop_epoch=1, last_epoch=1), *args, **kwargs)

    with monkeypatch.context() as patch:  # simulates a trial that the time limit ends early
        patch.setattr(inline, "TrialLoop", create_one_epoch_loop)
        summary = sweeps.debug(
            write_task(tmp_path, source), space="metric.yaml", set={"schedule": "constant"}, out="out"
        )
    assert summary.best.test
    repeated = sweeps.debug("out", trial=0)
    assert repeated.trials[0].history[:1] == sweeps.show("out").trials[0].history
    assert (repeated.best.epoch, repeated.best.test) == (3, None)


def test_space_without_defaults_has_no_baseline():
    space = {name: getattr(Recipe(), name) for name in RECIPE_SPACE} | {"lr": sweeps.Float(0.01, 0.1)}
    assert sweeps.classifier(nn.Identity, data=None).build_space("cpu").has_baseline
    assert not sweeps.classifier(nn.Identity, data=None, space=space).build_space("cpu").has_baseline


def test_muon_searches_only_anneal_but_accepts_any_pinned_schedule():
    space = tasks.cifar.build_space("cpu")
    assert space.get_active_variant("schedule", space.get_baseline()).values == ["anneal"]
    params = space.pin_values({"schedule": "step"}).get_baseline()
    assert (params["optimizer"], params["schedule"]) == ("muon", "step")


def test_cifar_searches_one_optimizer_on_cpu_but_accepts_others_when_pinned():
    def resolve_space(**options):
        return resolve_options(find_task("cifar"), Options(model="quicknet", **options), SweepFile(), "cpu").space

    assert {"optimizer", "augment"}.isdisjoint(resolve_space().get_searched_names())
    assert resolve_space(set={"optimizer": "sgd", "augment": "none"}).get_baseline().items() >= {
        "lr": 0.03, "momentum": 0.9, "augment": "none",
    }.items()  # fmt: skip


def test_all_models_use_the_first_share_of_the_selected_model():
    def get_first_shares(task):
        return {variant.values[0] for variant in task.build_space("cpu").variants["first_share"]}

    assert get_first_shares(tasks.cifar) == get_first_shares(tasks.cifar.select_model("quicknet")) == {0.15}
    assert get_first_shares(tasks.cifar.select_model("lenet")) == {1.0}  # the lab's recipes train on whole epochs


@pytest.mark.parametrize("size", [[24, 24], [12, 16]])
def test_each_augmented_image_is_a_window_of_its_original(size):
    torch.manual_seed(0)
    flip_mask = torch.arange(len(IMAGES)) % 2 == 0
    results = augment_images(torch.tensor(IMAGES), size, flip_mask, should_shift=True)
    starts = set()
    for original, result, flip in zip(IMAGES, results, flip_mask, strict=True):
        padded = np.pad(original, [(1, 1), (1, 1), (0, 0)], "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (*size, 3))
        (start,) = np.argwhere((windows == (result.flip(1) if flip else result).numpy()).all(axis=(2, 3, 4, 5)))
        starts.add(tuple(start))
    assert len(starts) >= 9


def test_epoch_yields_each_image_once_normalized_and_with_its_label(monkeypatch):
    monkeypatch.setitem(batch_loader.CHUNK_ELEMENT_COUNTS, "cpu", 20_000)
    data = Data.of((IMAGES, np.arange(103)), val=(~IMAGES[:2], [0, 1]), test=(~IMAGES[:2], [0, 1]))
    predictor = Predictor(nn.Identity(), data.info, "standard", uses_flips=False)
    loader, recipe = BatchLoader(data.train, data.info, CPU), Recipe(batch_size=5)
    order = ExampleSelector(loader.labels, recipe).select_indices(1, 1)
    chunks = loader.iter_train_chunks(order, recipe, predictor, 1, 1, torch.float32)
    indices, inputs = map(torch.cat, zip(*chunks, strict=True))
    labels = loader.labels[indices]
    assert sorted(labels.tolist()) == list(range(103)) != labels.tolist()
    torch.testing.assert_close(inputs, predictor(to_float_images(torch.tensor(IMAGES[labels]))))
    assert (float(inputs.mean()), float(inputs.std())) == pytest.approx((0, 1), abs=1e-3)


def test_holdout_is_stratified_deterministic_and_keeps_tiny_classes_in_training():
    labels = np.repeat([0, 1, 2, 3], [100, 10, 2, 1])
    remainder, holdout = Split.from_store(np.zeros((113, 1)), labels).split_holdout(0.2)
    assert np.bincount(holdout.labels, minlength=4).tolist() == [20, 2, 1, 0]
    assert sorted([*remainder.rows, *holdout.rows]) == list(range(113))
    assert holdout.rows[:5].tolist() == [2, 7, 10, 13, 16]  # stored sweeps need this split to resume


def test_device_cache_is_keyed_by_identity_and_freed_with_the_store():
    first, second = np.zeros((640, 2)), np.zeros((640, 2))
    second[1] = 1
    upload = batch_loader._upload_store
    assert upload(first, CPU) is upload(first, CPU)
    assert (upload(first, CPU).sum(), upload(second, CPU).sum()) == (0, 2)
    del first, second
    assert batch_loader._device_cache == {}


def test_trial_data_excludes_the_test_split():
    task = sweeps.classifier(lambda: nn.Linear(4, 3), data=(POINTS, LABELS))
    assert task.get_trial_data(task.load_data()).test is None


def test_dataset_is_read_once_unless_its_transforms_are_random():
    class NoisyDataset(Dataset):
        def __len__(self):
            return len(POINTS)

        def __getitem__(self, index):
            return torch.tensor(POINTS[index]) + torch.rand(4), ["ant", "bee", "cat"][LABELS[index]]

    fixed, noisy = Data.of(TensorDataset(torch.tensor(POINTS), torch.tensor(LABELS))), Data.of(NoisyDataset())
    np.testing.assert_array_equal(fixed.train.store, POINTS)
    assert isinstance(noisy.train.store, LazyDataset)
    assert not np.array_equal(noisy.train.read_inputs(), noisy.train.read_inputs())
    np.testing.assert_array_equal(noisy.val.read_inputs(), noisy.val.read_inputs())
    assert noisy.info.classes == ["ant", "bee", "cat"]
    task = sweeps.classifier(lambda: nn.Linear(4, 3), data=noisy)
    params = task.build_space("cpu").get_baseline()
    uninterrupted, resumed = (train_in_jobs(task, params, stops, noisy) for stops in ([3], [1, 3]))
    assert get_epoch_metrics(uninterrupted) == get_epoch_metrics(resumed)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((POINTS, LABELS[:5]), "103 inputs and labels of shape"),
        ((POINTS, LABELS + 0.5), "For regression"),
        ((POINTS, LABELS - 1), "range from -1"),
        ((POINTS * np.nan, LABELS), "NaN"),
        ((POINTS[:2], [0, 1]), "Too little data"),
        (7, "Expected a pair"),
    ],
)
def test_invalid_data_raises_input_error(pair, message):
    with pytest.raises(InputError, match=message):
        Data.of(pair)


def test_batched_orthogonalization_matches_separate_calls():
    batched = [torch.randn(8, inputs, 3, 3, generator=torch.manual_seed(inputs)) for inputs in (4, 8, 8)]
    separate = [each.clone() for each in batched]
    _orthogonalize_filters(batched, torch.float32)
    for each, other in zip(separate, batched, strict=True):
        _orthogonalize_filters([each], torch.float32)
        torch.testing.assert_close(each, other, atol=1e-4, rtol=0)
        assert (torch.linalg.svdvals(each.flatten(1)) - 1).abs().max() < 0.35
