"""A task whose trials do nothing or only sleep, to measure the sweep's overhead."""

import time

import sweeps


@sweeps.task(
    space={"lr": sweeps.Float(1e-4, 1e-1, log=True), "sleep": 0.0}, metric="loss", goal="minimize", epochs=10, eta=2
)
def empty(trial: sweeps.Trial) -> None:
    for epoch in trial.epochs():
        time.sleep(trial.params["sleep"])
        trial.report(loss=trial.params["lr"] + 1 / epoch)
