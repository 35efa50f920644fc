"""The same module as a task, whose best weights are exported. Run: sweep examples/lightning/task.py"""

import lightning
from train import Digits, make_loaders

import sweeps


@sweeps.task(space={"lr": sweeps.Float(1e-4, 1e-2, log=True)}, metric="val_loss", goal="minimize", epochs=4)
def digits(trial):
    options = {"max_epochs": 4, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(**options, callbacks=[sweeps.LightningCallback(trial)])
    trainer.fit(Digits(trial.params["lr"]), *make_loaders(), ckpt_path=trial.checkpoint)
