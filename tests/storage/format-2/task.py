"""The own loop of the stored sweeps. Its digest is in their journals, so do not edit it."""

import os
import time

import torch

import sweeps

SPACE = {
    "lr": sweeps.Float(0.01, 0.2, log=True),
    "width": sweeps.Int(2, 4),
    "activation": sweeps.Choice(["Tanh", "ReLU"]),
    "momentum": 0.5,
}


def load_data():
    inputs = torch.arange(24.0).view(8, 3) / 24
    return inputs, inputs.sum(1, keepdim=True)


@sweeps.task(space=SPACE, metric="loss", goal="minimize", epochs=9, data=load_data)
def train(trial):
    (inputs, targets), params = trial.data, trial.params
    activation = getattr(torch.nn, params["activation"])()
    model = torch.nn.Sequential(torch.nn.Linear(3, params["width"]), activation, torch.nn.Linear(params["width"], 1))
    optimizer = torch.optim.SGD(model.parameters(), params["lr"], params["momentum"])
    for _ in trial.epochs(model=model, optimizer=optimizer):
        time.sleep(float(os.getenv("EPOCH_SECONDS", "0")))
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            trial.report(loss=(model(inputs) - targets).square().mean())
