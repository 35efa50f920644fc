"""The export restores the scored object, and never lets the task's set-up modify the user's files."""

import json
import threading
from pathlib import Path

import pytest
import torch
from support import LOCAL, run_cli_json, write_task
from torch import nn

import sweeps
from sweeps.commands.export import export
from sweeps.trial import model_snapshot

task = sweeps.task(space={}, metric="loss", goal="minimize", epochs=4)
INPUTS = torch.linspace(-1, 1, 24).view(8, 3)
SETTINGS = {"scale": 1.0}


def compute_loss(model):
    with torch.no_grad():
        return model(INPUTS).square().mean().item()


def read_validation_scores(directory="out"):
    return json.loads(Path(directory, "best/model.json").read_text())["scores"]["validation"]


class Scaled(nn.Module):
    class_scale = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.lock = nn.Linear(3, 2), 1.0, threading.Lock()
        self.register_buffer("buffer_scale", torch.ones(()), persistent=False)

    def forward(self, inputs):
        return self.linear(inputs) * self.scale * self.class_scale * self.buffer_scale * SETTINGS["scale"]


SCALE_SETTERS = {
    "attribute": lambda model, value: setattr(model, "scale", value),
    "class attribute": lambda model, value: setattr(Scaled, "class_scale", value),
    "non-persistent buffer": lambda model, value: model.buffer_scale.fill_(value),
    "global": lambda model, value: SETTINGS.update(scale=value),
}


@pytest.fixture(autouse=True)
def reset_scales():
    Scaled.class_scale = SETTINGS["scale"] = 1.0


@pytest.mark.parametrize("set_scale", SCALE_SETTERS.values(), ids=SCALE_SETTERS)
def test_state_outside_the_state_dict_is_exported_as_of_the_best_epoch(set_scale):
    setup_calls = []

    @task
    def train(trial):
        setup_calls.append(trial.number)
        model = Scaled().eval()
        nn.utils.parametrizations.weight_norm(model.linear)
        for epoch in trial.epochs(model=model):
            set_scale(model, [4.0, 0.5, 2.0, 3.0][epoch - 1])
            trial.report(loss=compute_loss(model))

    forward = Scaled.forward
    best = sweeps.debug(train, out="out").best
    assert (best.epoch, setup_calls, read_validation_scores()["loss"]) == (2, [0], best.value)
    assert compute_loss(sweeps.load("out")) == pytest.approx(best.value, rel=1e-5)
    assert Scaled.forward is forward


def test_a_sweep_keeps_the_outputs_of_its_trials_and_exports_any_kept_trial():
    source = """
        import pathlib, sweeps, torch

        class Net(torch.nn.Linear):
            divisor = 1
            def forward(self, inputs):
                return super().forward(inputs) / self.divisor

        @sweeps.task(space={"x": sweeps.Float(1, 2)}, metric="loss", goal="minimize", epochs=2)
        def train(trial):
            model, log = Net(3, 1), open(pathlib.Path(__file__).with_name(f"{trial.number}.txt"), "w")
            for epoch in trial.epochs(model=model):
                model.divisor = epoch * trial.params["x"]
                print(epoch, file=log, flush=True)
                with torch.no_grad():
                    trial.report(loss=model(torch.linspace(-1, 1, 24).view(8, 3)).square().mean())
    """
    summary = run_cli_json(write_task(".", source), "--trials", 2, "--no-early-stop", "--out", "out", *LOCAL)
    for trial in summary["trials"]:
        model = sweeps.load(export("out", trial=trial["number"], format="pt2"))
        assert compute_loss(model) == pytest.approx(trial["best_value"], rel=1e-5)
    assert [Path(f"{number}.txt").read_text() for number in range(2)] == ["1\n2\n"] * 2


def test_the_built_in_loop_exports_a_networks_random_attributes():
    class RandomFeatures(nn.Module):
        def __init__(self):
            super().__init__()
            self.projection, self.head = torch.randn(3, 16), nn.Linear(16, 2)

        def forward(self, inputs):
            return self.head(inputs @ self.projection)

    inputs = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    data = inputs, (inputs[:, 0] > 0).long()
    best = sweeps.debug(sweeps.classifier(RandomFeatures, data=data, epochs=8), set={"lr": 0.03}, out="out").best
    assert best.value > 0.9 and best.test["accuracy"] > 0.9


def test_a_model_that_was_scored_in_training_mode_claims_no_score():
    @task
    def train(trial):
        model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5))
        for _ in trial.epochs(model=model):
            trial.report(loss=compute_loss(model))

    assert "model.eval()" in " ".join(sweeps.debug(train, out="out").notes)
    assert read_validation_scores() is None and Path("out/best/model.pt2").is_file()


def test_a_snapshot_that_contains_a_secret_is_not_stored(monkeypatch):
    model = nn.Linear(1, 1)
    model.token = "hf_example0123456789"
    assert model.token.encode() in model_snapshot.serialize_module(model)
    monkeypatch.setenv("HF_TOKEN", model.token)
    assert model_snapshot.serialize_module(model) is None


class TestWithoutSnapshot:
    @pytest.fixture(autouse=True)
    def disable_snapshots(self, monkeypatch):
        monkeypatch.setattr(model_snapshot, "MAX_SNAPSHOT_BYTES", 10)

    @staticmethod
    def make_task(log_path, scale=1.0):
        @task
        def train(trial):
            model = Scaled().eval()
            model.scale = float(Path("inputs/scale.txt").read_text())
            with Path(log_path).open("w") as log:
                for epoch in trial.epochs(model=model):
                    model.buffer_scale.fill_(scale)
                    print(epoch, file=log)
                    trial.report(loss=compute_loss(model))

        write_task("inputs", "3", "scale.txt")
        return train

    def test_the_set_up_reads_its_inputs_and_writes_to_a_temporary_directory(self):
        best = sweeps.debug(self.make_task("log.txt"), out="out").best
        assert compute_loss(sweeps.load("out")) == pytest.approx(read_validation_scores()["loss"], rel=1e-5)
        assert (read_validation_scores()["loss"], Path("log.txt").read_text()) == (best.value, "1\n2\n3\n4\n")

    def test_the_set_up_cannot_truncate_a_file_by_its_absolute_path(self, capsys):
        sweeps.debug(self.make_task(Path("log.txt").absolute()), out="out")
        assert Path("log.txt").read_text() == "1\n2\n3\n4\n" and "would modify" in capsys.readouterr().err

    def test_a_model_with_different_outputs_is_not_exported(self, capsys):
        sweeps.debug(self.make_task("log.txt", scale=2.0), out="out")
        assert "does not reproduce" in capsys.readouterr().err and not Path("out/best/model.pt2").exists()

    def test_a_trial_of_an_earlier_release_is_exported_without_a_score(self):
        sweeps.debug(train := self.make_task("log.txt"), out="out")
        next(Path("out/checkpoints/0").glob("model-*.pt")).unlink()
        model = sweeps.load(export("out", format="pt2", task=train))
        assert compute_loss(model) == pytest.approx(read_validation_scores()["loss"], rel=1e-5)
        assert model.card["scores"]["validation"] is None


def test_evaluation_under_vmap_is_exported():
    @task
    def train(trial):
        model = nn.Linear(3, 2).eval()
        for _ in trial.epochs(model=model):
            with torch.no_grad():
                model(INPUTS)
                trial.report(other=0)
            model.train()(INPUTS)
            with torch.no_grad():
                trial.report(loss=torch.vmap(model.eval())(INPUTS).square().mean())

    assert sweeps.debug(train, out="out").best.value > 0 and Path("out/best/model.safetensors").is_file()


def test_torch_save_in_a_set_up_rerun_cannot_overwrite_a_file(monkeypatch, capsys):
    monkeypatch.setattr(model_snapshot, "MAX_SNAPSHOT_BYTES", 10)
    path = Path("latest.pt").absolute()

    @task
    def train(trial):
        model = nn.Linear(3, 2).eval()
        torch.save(0, path)
        for epoch in trial.epochs(model=model):
            torch.save(epoch, path)
            trial.report(loss=compute_loss(model))

    sweeps.debug(train, out="out")
    assert torch.load(path) == 4 and "would modify" in capsys.readouterr().err
