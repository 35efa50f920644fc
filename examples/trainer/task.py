"""The same fine-tune as a task, whose best weights are exported. Run: sweep examples/trainer/task.py"""

from train import make_trainer

import sweeps


@sweeps.task(space={"lr": sweeps.Float(1e-5, 3e-4, log=True)}, metric="eval_loss", goal="minimize", epochs=3)
def fine_tune(trial):
    trainer = make_trainer(trial.params["lr"], callbacks=[sweeps.TransformersCallback(trial)])
    trainer.train(resume_from_checkpoint=trial.checkpoint)
