"""An export is the model that was scored, and has the same call signature."""

import contextlib
import copy
import errno
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import sweeps
from sweeps.commands.export import export
from sweeps.errors import CheckpointWriteError
from sweeps.trial.scored_model import ScoredModel

task = sweeps.task(space={}, metric="loss", goal="minimize", epochs=4)
INPUTS = torch.linspace(-1, 1, 24).view(8, 3)


def compute_loss(outputs):
    return (outputs - INPUTS.sum(1, keepdim=True)).square().mean()


def make_task(variant):
    """Return a task with a model and a second set of weights. `variant` selects which is scored, and how."""

    def train(trial):
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        averaged = None if variant in ("replaced", "functional", "late") else AveragedModel(model)
        mean_weights = {name: weight.clone() for name, weight in model.state_dict().items()}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if variant == "named":
            trial.keep(averaged)
        for epoch in trial.epochs(model=model, optimizer=optimizer, averaged=averaged if variant == "listed" else None):
            if variant == "replaced" and epoch == 2:
                model = copy.deepcopy(model)
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
            if variant == "late" and epoch == 2:
                averaged = AveragedModel(model)
            optimizer.zero_grad()
            loss = compute_loss(model(INPUTS))
            with torch.no_grad():
                loss = loss + (0 * averaged(INPUTS).sum() if variant == "teacher" else 0)
            compute_loss(model(INPUTS)).backward()
            optimizer.step()
            if averaged and variant != "teacher":
                averaged.update_parameters(model)
            for mean, weight in zip(mean_weights.values(), model.state_dict().values(), strict=True):
                mean.lerp_(weight, 0.3)
            with contextlib.nullcontext() if variant == "listed" else torch.no_grad():
                other = compute_loss(model(INPUTS)) if variant in ("both", "named") else 0
                if variant == "functional":
                    outputs = torch.func.functional_call(model, mean_weights, INPUTS)
                elif averaged is None or variant == "teacher":
                    outputs = model(INPUTS)
                else:
                    outputs = {"inner": averaged.module, "forward": averaged.module.forward}.get(variant, averaged)(
                        INPUTS
                    )
            assert b"sweeps" not in pickle.dumps(model)
            trial.report(loss=compute_loss(outputs), other=other)

    return task(train)


@pytest.mark.parametrize("variant", ["listed", "unlisted", "inner", "functional", "replaced", "teacher", "named"])
def test_the_export_reproduces_the_best_score(variant):
    best = sweeps.debug(make_task(variant), out="out").best
    assert best.epoch > 2 and compute_loss(sweeps.load("out")(INPUTS)).item() == pytest.approx(best.value, rel=1e-5)


def test_an_average_created_after_the_first_epoch_is_exported():
    best = sweeps.debug(make_task("late"), out="out").best
    averaged = AveragedModel(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    averaged.load_state_dict(safetensors.torch.load_file("out/best/model.safetensors"))
    assert compute_loss(averaged(INPUTS)).item() == pytest.approx(best.value, rel=1e-5)


@pytest.mark.parametrize("variant", ["both", "forward"])
def test_no_score_is_recorded_if_the_scored_model_is_ambiguous(variant):
    assert "trial.keep(model)" in " ".join(sweeps.debug(make_task(variant), out="out").notes)
    assert json.loads(Path("out/best/model.json").read_text())["scores"]["validation"] is None


class MaskedEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 2)

    def forward(self, tokens, extra, mask=None, scale=1):
        return scale * (self.embed(tokens) * mask[..., None]).sum(1) + extra


@pytest.mark.parametrize("export_format", ["pt2", "onnx"])
def test_several_inputs_keywords_and_dynamic_sizes_are_exported(export_format):
    @task
    def train(trial):
        model = MaskedEmbedding()
        for _ in trial.epochs(model=model):
            for batch, length in ((4, 5), (3, 12)):
                outputs = model(
                    torch.ones(batch, length).long(), torch.ones(batch, 2), mask=torch.ones(batch, length), scale=2
                )
            trial.report(loss=outputs.sum())

    sweeps.debug(train, out="out")
    loaded, original = sweeps.load(export("out", format=export_format, task=train)), MaskedEmbedding()
    original.load_state_dict(torch.load(export("out", format="pth"), weights_only=True))
    inputs, mask = (torch.randint(9, (2, 7)), torch.rand(2, 2)), torch.rand(2, 7)
    torch.testing.assert_close(loaded(*inputs, mask=mask), original(*inputs, mask=mask, scale=2))
    assert [entry["shape"] for entry in loaded.card["input"]["inputs"]] == [[None], [2], [None]]


def test_a_model_that_cannot_be_traced_prints_one_warning_line(capfd):
    class Branching(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) if inputs.sum() > 0 else inputs

    @task
    def train(trial):
        model = Branching(3, 3)
        for _ in trial.epochs(model=model):
            trial.report(loss=model(INPUTS).sum())

    sweeps.debug(train, out="out")
    lines = [line for line in "".join(capfd.readouterr()).splitlines() if not line.startswith(("epoch", "Trial"))]
    assert len(lines) == 1 and "no model.pt2" in lines[0] and Path("out/best/model.safetensors").exists()


def test_a_full_disk_is_a_checkpoint_write_error_and_leaves_no_file(tmp_path):
    (path := tmp_path / "model").symlink_to("/dev/full")
    with pytest.raises(CheckpointWriteError) as raised:
        ScoredModel(bytes(100_000)).save(path)
    assert (raised.value.errno, raised.value.filename, path.is_symlink()) == (errno.ENOSPC, str(tmp_path), False)
