"""A killed trial of Lightning or the Trainer equals an uninterrupted one, on models of a few weights."""

import lightning
import pytest
import torch
import torchmetrics
import transformers
from torch.utils.data import DataLoader
from trial_harness import get_epoch_metrics, get_history, get_no_checkpoint_reasons, train_with_kill

import sweeps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Regressor(lightning.LightningModule):
    def __init__(self, maybe_kill):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))
        self.error = torchmetrics.MeanMetric()
        self.maybe_kill = maybe_kill

    def training_step(self, batch):
        self.maybe_kill(self.current_epoch + 1)
        return (self.layers(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.error(loss := (self.layers(batch) - 1).square().mean())
        self.log("error", self.error)
        self.log_dict({"loss": loss, "constant": 1.0, "lr": self.optimizers().param_groups[0]["lr"]})

    def on_train_epoch_end(self):
        self.layers[1].weight.data *= 0.9
        self.log("finished_epoch", self.current_epoch + 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "constant"}}


class CountingRegressor(Regressor):
    epoch_count = 0

    def on_train_epoch_end(self):
        self.epoch_count += 1
        self.log("late_count", float(self.epoch_count * (self.current_epoch == 5)))


class ReinitializingRegressor(Regressor):
    def on_train_start(self):
        self.layers[1].reset_parameters()


class CountingCallback(lightning.Callback):
    count = 0

    def on_train_epoch_end(self, trainer, pl_module):
        self.count += 1
        pl_module.log("callback_count", float(self.count))


class SavedCountingCallback(CountingCallback):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]


def make_lightning_function(module_class=Regressor, make_callbacks=list, **options):
    def train(trial, maybe_kill):
        inputs = torch.randn(8, 2)
        loader = DataLoader(inputs, 2, shuffle=True, generator=torch.Generator().manual_seed(1))
        callbacks = [sweeps.LightningCallback(trial), *make_callbacks()]
        trainer = lightning.Trainer(**QUIET | {"max_epochs": 6} | options, callbacks=callbacks)
        trainer.fit(module_class(maybe_kill), loader, DataLoader(inputs, 8), ckpt_path=trial.checkpoint)

    return train


def make_stateful_callbacks():
    return [SavedCountingCallback(), lightning.pytorch.callbacks.EarlyStopping("constant", patience=4)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"make_callbacks": make_stateful_callbacks},
        {"max_epochs": -1, "max_steps": 24},
        {"val_check_interval": 0.5},
        {"logger": True, "enable_checkpointing": True, "enable_progress_bar": True},
    ],
    ids=["plain", "callbacks", "max_steps", "mid-epoch validation", "logger and checkpoints"],
)
def test_lightning_resumes_exactly_without_repeating_an_epoch(options):
    train = make_lightning_function(**options)
    messages = train_with_kill(train, kill_epoch=4)
    assert get_no_checkpoint_reasons(messages) == []
    assert get_epoch_metrics(messages) == get_epoch_metrics(train_with_kill(train, kill_epoch=None))


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [
        ({"module_class": CountingRegressor}, "model"),
        ({"module_class": ReinitializingRegressor}, "model"),
        ({"make_callbacks": lambda: [CountingCallback()]}, "count"),
        ({"reload_dataloaders_every_n_epochs": 2}, "data loaders"),
    ],
)
def test_lightning_trains_from_the_seed_when_its_checkpoint_is_incomplete(options, expected_name):
    train = make_lightning_function(**options)
    messages = train_with_kill(train, kill_epoch=4)
    assert get_history(messages) == get_epoch_metrics(train_with_kill(train, kill_epoch=None))
    assert expected_name in get_no_checkpoint_reasons(messages)[0]


def test_lightning_metric_from_the_epoch_end_hook_belongs_to_its_own_epoch():
    history = get_epoch_metrics(train_with_kill(make_lightning_function(), kill_epoch=None))
    assert [metrics["finished_epoch"] for _, metrics in history] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("options", "report_count"), [({"val_check_interval": 0.5}, 12), ({"max_epochs": -1}, 6)])
def test_report_limit_applies_only_to_a_framework_without_its_own_limit(options, report_count):
    assert len(get_epoch_metrics(train_with_kill(make_lightning_function(**options), kill_epoch=None))) == report_count


class LossModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))

    def forward(self, inputs, labels=None):
        logits = self.layers(inputs)
        return {"loss": (logits - 1).square().mean(), "logits": logits}


class KillCallback(transformers.TrainerCallback):
    def __init__(self, maybe_kill):
        self.maybe_kill = maybe_kill

    def on_step_end(self, args, state, control, **_):
        self.maybe_kill(state.epoch)


class WarmupTrainer(transformers.Trainer):
    call_count = 0

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        self.call_count += 1
        outputs = model(**inputs)
        loss = outputs["loss"] * min(1, self.call_count / 20)
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize("trainer_class", [transformers.Trainer, WarmupTrainer])
def test_trainer_with_add_callback_uses_the_trial_directory_and_resumes_exactly(trainer_class, tmp_path):
    def train(trial, maybe_kill):
        rows = [{"inputs": row, "labels": 0} for row in torch.randn(8, 2)]
        arguments = transformers.TrainingArguments(
            "shared-output",
            learning_rate=0.1,
            num_train_epochs=6,
            per_device_train_batch_size=4,
            eval_strategy="epoch",
            save_strategy="epoch",
            logging_steps=5,
            load_best_model_at_end=True,
            report_to="none",
        )
        trainer = trainer_class(LossModel(), arguments, train_dataset=rows, eval_dataset=rows)
        trainer.add_callback(sweeps.TransformersCallback(trial))
        trainer.add_callback(KillCallback(maybe_kill))
        trainer.train(resume_from_checkpoint=trial.checkpoint)
        trainer.evaluate()

    messages, expected = (train_with_kill(train, kill_epoch=epoch, metric="eval_loss") for epoch in (4, None))
    assert (get_history(messages), messages[-1].report.results) == (
        get_epoch_metrics(expected),
        expected[-1].report.results,
    )
    reasons = get_no_checkpoint_reasons(messages)
    if trainer_class is WarmupTrainer:
        assert "trainer.call_count" in reasons[0]
    else:
        assert (reasons, get_epoch_metrics(messages)) == ([], get_epoch_metrics(expected))
        assert messages[-1].report.results["final_eval_loss"] == min(
            m["eval_loss"] for _, m in get_epoch_metrics(messages)
        )
    assert not list(tmp_path.glob("shared-output/*"))
