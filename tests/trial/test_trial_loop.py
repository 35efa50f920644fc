import collections
import copy
import functools
import itertools
import math
import random
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from trial_harness import (
    EvictingHost,
    get_checkpoint_reports,
    get_epoch_metrics,
    get_history,
    get_no_checkpoint_reasons,
    get_pause_epochs,
    read_last_weights,
    train_in_jobs,
)

import sweeps
from sweeps.trial import checkpoint_policy, epoch_recorder
from sweeps.trial import loop as trial_loop

make_task = sweeps.task(space={}, metric="loss", goal="minimize", epochs=5)


def run_step(model, optimizer):
    optimizer.zero_grad()
    (loss := model(torch.randn(4, 2)).square().mean()).backward()
    optimizer.step()
    return loss


def test_evicted_trial_equals_an_uninterrupted_one():
    @make_task
    def train(trial):
        model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.LambdaLR(optimizer, lambda e: np.cos(e / 9))]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [2])
        generator = np.random.default_rng(1)
        loader = DataLoader(range(9), shuffle=True, generator=torch.Generator())
        trial.state["recent"] = []
        for epoch in trial.epochs(model=model, optimizer=optimizer, scheduler=scheduler):
            if epoch == 2:
                model[0].requires_grad_(True)
                model[2].eval()
            trial.state["recent"].append(np.float32(random.random() + np.random.rand() + generator.random()))
            trial.report(loss=run_step(model, optimizer), noise=sum(trial.state["recent"]), first=next(iter(loader)))
            scheduler.step()  # after the report, but before the checkpoint

    uninterrupted, paused = train_in_jobs(train, {}, [6]), train_in_jobs(train, {}, [1, 2, 3, 6])
    assert get_epoch_metrics(paused) == get_epoch_metrics(uninterrupted)
    assert read_last_weights(paused) == read_last_weights(uninterrupted)
    assert get_pause_epochs(paused) == [1, 2, 3]


def test_best_weights_are_copied_at_the_report():
    @make_task
    def train(trial):
        model = nn.Linear(1, 1, bias=False)
        for epoch in trial.epochs(model=model):
            nn.init.constant_(model.weight, epoch)
            trial.report(loss=[5, 1, 1, 3, 2][epoch - 1])
            nn.init.constant_(model.weight, -1)
            trial.report(val_loss=[0, 2, 1, 0, 0][epoch - 1])

    assert safetensors.torch.load(read_last_weights(train_in_jobs(train, {}, [2, 5])))["weight"].item() == 3


def test_code_after_the_loop_runs_only_on_completion_and_break_completes():
    after = []

    @make_task
    def train(trial):
        try:
            for epoch in trial.epochs(model=nn.Linear(1, 1)):
                trial.report(loss=1 / epoch)
                if epoch == 3:
                    break
        except Exception:
            after.append("swallowed the pause")
        after.append(epoch)
        trial.report(test_loss=0.5)

    messages = train_in_jobs(train, {}, [1, 4], last_epoch=9)
    assert after == [3]
    assert (messages[-1].status, messages[-1].report.results) == ("complete", {"test_loss": 0.5})
    assert len(get_epoch_metrics(messages)) == 3


@pytest.mark.parametrize("metrics", [{"loss": math.nan}, {"loss": -math.inf}, {"loss": 0, "train_loss": math.inf}])
def test_nan_or_infinity_ends_the_trial_at_once(metrics):
    @make_task
    def train(trial):
        for epoch in trial.epochs():
            trial.report(**(metrics if epoch == 2 else {"loss": 1, "precision": math.nan}))
            assert epoch == 1

    messages = train_in_jobs(train, {}, [5])
    assert messages[-1].status == "diverged"
    assert get_epoch_metrics(messages) == [(1, {"loss": 1, "precision": None})]


class RandomDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.generator.random()


GLOBAL_COUNTER = itertools.count()


@functools.cache
def get_cached_list():
    return []


class BaseDataset:
    def __getitem__(self, index):
        return next(GLOBAL_COUNTER)


class DerivedDataset(BaseDataset):
    pass


class CountingLinear(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls


class ClassCounter:
    total = 0


def train_with_unlisted_state(kind, trial):
    """Train with one stateful object, selected by `kind`, that is not passed to `trial.epochs`."""
    model = (CountingLinear if kind == "model" else nn.Linear)(2, 1)
    optimizer, adam = torch.optim.SGD(model.parameters(), 0.1), torch.optim.Adam(model.parameters(), 0.1)
    count, late = 0, None
    average = {"w": torch.zeros(1, 2)}
    holder = types.SimpleNamespace(schedule=lr_scheduler.StepLR(optimizer, 1))
    numbers = itertools.count()
    stream = (n for n in range(99)) if kind == "stream" else None
    data = DerivedDataset() if kind == "inherited" else RandomDataset()
    loader = DataLoader(RandomDataset(), num_workers=1, persistent_workers=True) if kind == "loader" else None
    ClassCounter.total = 0
    get_cached_list.cache_clear()
    mask = (torch.arange(50_000) == 1).float()
    global GLOBAL_COUNTER
    GLOBAL_COUNTER = itertools.count()
    epochs = trial.epochs(model=model, optimizer=optimizer)
    for epoch in epochs:
        extra = 0
        match kind:
            case "count":
                extra = count = count + 1
            case "average":
                extra = average["w"].lerp_(model.weight.detach(), 0.5).sum()
            case "numbers" | "stream":
                extra = next(numbers if kind == "numbers" else stream)
            case "data":
                extra = data[0]
            case "loader":
                extra = sum(loader)
            case "adam":
                run_step(model, adam)
            case "holder":
                holder.schedule.step()
            case "ClassCounter":
                extra = ClassCounter.total = ClassCounter.total + 1
            case "late" if epoch >= 2:
                run_step(model, late := late or torch.optim.Adam(model.parameters()))
            case "optimizer.param_groups" if epoch == 2:
                optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
            case "cached":
                get_cached_list().append(1)
                extra = len(get_cached_list())
            case "mask":
                mask[[2 * epoch - 1, 2 * epoch + 1]] = mask[[2 * epoch + 1, 2 * epoch - 1]]
                extra = mask.argmax()
            case "hook" if epoch == 2:
                model.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
            case "inherited":
                extra = data[1]
            case "previous":
                extra, previous = (previous if epoch > 1 else 0), epoch  # noqa: F821, F841
            case "replaced" if epoch == 2:
                model = copy.deepcopy(model)
                optimizer = torch.optim.SGD(model.parameters(), 0.05)
        trial.report(loss=run_step(model, optimizer), extra=extra)


@pytest.mark.filterwarnings("ignore:Detected call of", "ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    "kind",
    [
        "count",
        "average",
        "numbers",
        "stream",
        "data",
        "loader",
        "adam",
        "holder",
        "ClassCounter",
        "late",
        "optimizer.param_groups",
        "previous",
        "inherited",
        "cached",
        "mask",
        "hook",
        "replaced",
        "model",
    ],
)
def test_evicted_trial_with_unlisted_state_is_exact_and_names_that_state(kind):
    train = make_task(lambda trial: train_with_unlisted_state(kind, trial))
    evicted = train_in_jobs(train, {}, [1, 3, 5])
    assert get_history(evicted) == get_epoch_metrics(train_in_jobs(train, {}, [5]))
    expected_name = {"replaced": "model", "inherited": "data", "hook": "model"}.get(kind, kind)
    assert expected_name in get_no_checkpoint_reasons(evicted)[0]


def test_enumerate_counter_is_detected_as_state():
    @make_task
    def train(trial):
        for passes, _ in enumerate(trial.epochs(), 1):
            trial.report(loss=passes)

    assert [(e, m["loss"]) for e, m in get_epoch_metrics(train_in_jobs(train, {}, [1, 3]))] == [
        (1, 1),
        (1, 1),
        (2, 2),
        (3, 3),
    ]


def test_unserializable_state_disables_checkpoints_without_failing_the_trial():
    @make_task
    def train(trial):
        for epoch in trial.epochs(model=nn.Linear(1, 1)):
            trial.state.setdefault("recent", collections.deque()).append(epoch)
            trial.report(loss=sum(trial.state["recent"]))

    messages = train_in_jobs(train, {}, [1, 3])
    assert "collections.deque" in get_no_checkpoint_reasons(messages)[0]
    assert get_history(messages)[-1] == (3, {"loss": 6})


def test_unusual_tensors_never_stop_training():
    @make_task
    def train(trial):
        model = nn.ModuleDict({"lazy": nn.LazyLinear(1), "table": nn.Embedding(4, 2, sparse=True)})
        model.register_buffer("graph", torch.eye(3).to_sparse())
        model.register_buffer("phases", torch.ones(2, dtype=torch.complex128))
        model["tied"] = nn.Linear(2, 4, bias=False)
        model["tied"].weight = model["table"].weight
        for _ in trial.epochs(model=model):
            (loss := model["lazy"](model["table"](torch.tensor([1]))).sum()).backward()
            trial.report(loss=loss)

    messages = train_in_jobs(train, {}, [1, 3])
    assert get_history(messages) == get_epoch_metrics(train_in_jobs(train, {}, [3]))
    assert torch.equal(safetensors.torch.load(read_last_weights(messages))["graph"], torch.eye(3))


def test_model_observer_causes_no_graph_break():
    @make_task
    def train(trial):
        model = torch.compile(nn.Sequential(nn.Linear(2, 1)), backend="eager", fullgraph=True)
        for _ in trial.epochs(model=model):
            trial.report(loss=model(torch.ones(4, 2)).sum())

    assert safetensors.torch.load(read_last_weights(train_in_jobs(train, {}, [2]))).keys() == {"0.weight", "0.bias"}


def test_slow_save_is_deferred_until_it_is_a_small_fraction_of_training_time(monkeypatch):
    now, save = [0.0], trial_loop.Checkpoint.save_state
    monkeypatch.setattr(trial_loop, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(checkpoint_policy, "time", trial_loop.time)
    monkeypatch.setattr(epoch_recorder, "time", trial_loop.time)
    monkeypatch.setattr(trial_loop.Checkpoint, "count_bytes", lambda _: 1e9)
    monkeypatch.setattr(trial_loop.Checkpoint, "save_state", lambda *a: (save(*a), now.append(now.pop() + 2)))
    monkeypatch.setattr(EvictingHost, "report_interval_seconds", 0)
    monkeypatch.setattr(trial_loop.StateCheck, "find_unsaved_state", lambda _: [])
    monkeypatch.setattr(Path, "exists", lambda _: False)  # the driver has moved the previous checkpoint

    @make_task
    def train(trial):
        for _ in trial.epochs():
            now[0] += 10
            trial.report(loss=1)

    messages = train_in_jobs(train, {}, [13])
    assert [report.epochs[-1]["epoch"] for report in get_checkpoint_reports(messages)] == [4, 8, 12]
    assert {epoch["seconds"] for message in messages for epoch in message.report.epochs} == {10}


def test_unused_and_per_epoch_objects_need_not_be_listed():
    @make_task
    def train(trial):
        model, teacher = nn.Linear(2, 1), nn.Linear(2, 1)
        unused = lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
        for _ in trial.epochs(model=model):
            trial.report(loss=run_step(model, torch.optim.SGD(model.parameters())), other=teacher(torch.ones(2)))
        return unused

    assert get_epoch_metrics(train_in_jobs(train, {}, [1, 3])) == get_epoch_metrics(train_in_jobs(train, {}, [3]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda t: [t.report(los=1) for _ in t.epochs()], "without the sweep's metric 'loss'.*Did you mean 'los'"),
        (lambda t: None, "returned without the sweep's metric"),
        (lambda t: [t.report(error=1) for _ in t.epochs()], "It reported error"),
        (lambda t: t.keep("forest"), "trial.folder"),
        (lambda t: [t.report(loss=torch.ones(3)) for _ in t.epochs()], "single numbers"),
        (lambda t: list(t.epochs(count=3)), "cannot save 'count'"),
        (lambda t: (t.epochs(), t.epochs()), "twice"),
    ],
)
def test_usage_error_names_its_cause(body, message):
    with pytest.raises(sweeps.InputError, match=message):
        train_in_jobs(make_task(body), {}, [1, 2])


def test_dotted_parameters_iterate_once_and_support_nested_lookup():
    def train(trial):
        assert [f"{name}={value}" for name, value in trial.params.items()] == ["a.b=2"] and "a" in trial.params
        trial.report(loss=trial.params["a"]["b"] + trial.params["a.b"] + trial.params.get("c", 0))

    messages = train_in_jobs(make_task(train), {"a.b": 2}, [5])
    assert (get_epoch_metrics(messages), messages[-1].status) == ([(1, {"loss": 4})], "complete")


def test_each_report_of_the_metric_is_a_step_without_a_loop():
    @make_task
    def train(trial):
        for value in (5, 4, 3, 2, 1, 2, 3):
            trial.report(other=-value, epoch=7)
            trial.report(loss=value)
        trial.report(test=9)

    messages = train_in_jobs(train, {}, [2, 5])
    assert get_pause_epochs(messages) == [2]
    assert get_history(messages)[4:] == [(n, {"other": 4 - n, "own_epoch": 7, "loss": n - 4}) for n in (5, 6, 7)]
    assert messages[-1].report.results == {"test": 9}


def test_pause_is_deferred_to_an_epoch_with_the_metric():
    @make_task
    def train(trial):
        for epoch in trial.epochs():
            trial.report(**{"other" if epoch % 3 else "loss": epoch})

    assert get_pause_epochs(train_in_jobs(train, {}, [1], last_epoch=9)) == [3]


def test_task_is_callable_outside_a_sweep():
    @sweeps.task(space={"x": sweeps.Float(0, 2), "y": 3}, metric="loss", goal="minimize", epochs=2, data=lambda: 10)
    def train(trial):
        return [trial.report(loss=0) or epoch * trial.params["x"] + trial.data for epoch in trial.epochs()]

    assert (train(), train(x=5)) == ([11, 12], [15, 20])
    custom_trial = types.SimpleNamespace(report=lambda loss: None, epochs=lambda: [1], params={"x": 1}, data=0)
    assert train(custom_trial) == [1]
