"""The callbacks for Lightning and the Trainer, on the examples."""

import pytest
import safetensors.torch
import torch
from support import LOCAL, ROOT, needs_model, run_cli_json
from trial_harness import get_epoch_metrics, read_last_weights, train_in_jobs

import sweeps
from sweeps.tasks.loader import find_task

pytestmark = pytest.mark.slow
TRAINER = pytest.param("trainer", marks=needs_model("sentence-transformers/all-MiniLM-L6-v2"))


def get_example_globals(name):
    return find_task(ROOT / "examples" / name / "task.py").task.function.__globals__


@pytest.mark.parametrize("example", ["lightning", TRAINER])
def test_evicted_trial_resumes_exactly_from_the_framework_checkpoint(example):
    task = find_task(ROOT / "examples" / example / "task.py").task
    uninterrupted, evicted = (train_in_jobs(task, {"lr": 2e-4}, stops) for stops in ([task.epochs], [1, task.epochs]))
    assert get_epoch_metrics(evicted) == get_epoch_metrics(uninterrupted)
    assert len(get_epoch_metrics(uninterrupted)) == task.epochs
    assert read_last_weights(evicted) == read_last_weights(uninterrupted)


def test_lightning_export_reproduces_the_best_score():
    summary = run_cli_json(ROOT / "examples/lightning/task.py", "--trials", 4, "--out", "out", *LOCAL)
    pixels, labels = get_example_globals("lightning")["make_loaders"]()[1].dataset.tensors
    loss = torch.nn.functional.cross_entropy(sweeps.load("out")(pixels), labels)
    assert loss.item() == pytest.approx(summary["best"]["value"], rel=1e-4)


@needs_model("sentence-transformers/all-MiniLM-L6-v2")
def test_trainer_export_reproduces_the_best_score():
    summary = run_cli_json(ROOT / "examples/trainer/task.py", "--trials", 3, "--out", "out", *LOCAL)
    trainer = get_example_globals("trainer")["make_trainer"](0, callbacks=[])
    trainer.model.load_state_dict(safetensors.torch.load_file("out/best/model.safetensors"))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(summary["best"]["value"], rel=1e-4)


def test_lightning_export_has_the_averaged_weights():
    example = get_example_globals("lightning")
    lightning, loaders = example["lightning"], example["make_loaders"]()

    @sweeps.task(space={}, metric="val_loss", goal="minimize", epochs=2)
    def train_with_averaging(trial):
        callbacks = [lightning.pytorch.callbacks.WeightAveraging(), sweeps.LightningCallback(trial)]
        lightning.Trainer(max_epochs=2, logger=False, callbacks=callbacks).fit(example["Digits"](0.01), *loaders)

    best, (pixels, labels) = sweeps.debug(train_with_averaging, out="out").best, loaders[1].dataset.tensors
    loss = torch.nn.functional.cross_entropy(sweeps.load("out")(pixels), labels)
    assert loss.item() == pytest.approx(best.value, rel=1e-4)
