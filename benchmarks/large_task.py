"""A task with a large state and no computation. A third of the state is weights, and the rest is Adam's moments."""

import os
import time

import torch

import sweeps

STATE_MEGABYTES = int(os.environ.get("STATE_MB", 300))
EPOCH_SECONDS = 2
LAYER_COUNT = 20


@sweeps.task(space={"offset": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=27)
def large(trial: sweeps.Trial) -> None:
    start_time = time.monotonic()
    model = torch.nn.ParameterList(
        torch.ones(1 + STATE_MEGABYTES * 10**6 // (12 * LAYER_COUNT)) for _ in range(LAYER_COUNT)
    )
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        optimizer.state[weight] = {
            "step": torch.tensor(1.0),
            "exp_avg": weight.detach() * 0.1,
            "exp_avg_sq": weight.detach() * 0.01,
        }
    setup_seconds = time.monotonic() - start_time
    for epoch in trial.epochs(model=model, optimizer=optimizer):
        time.sleep(EPOCH_SECONDS)
        # The loss improves in every epoch, so the weights are saved each time.
        trial.report(loss=trial.params["offset"] + 1 / epoch, setup_seconds=setup_seconds)
