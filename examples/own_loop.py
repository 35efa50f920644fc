"""Level 2: your own loop, here for regression. Run: sweep examples/own_loop.py"""

import torch
from sklearn.datasets import load_diabetes
from torch import nn

import sweeps


def load_data():
    """Called once per sweep. Every trial gets the result as trial.data."""
    x, y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
    x, y = x * 20, y[:, None] / 100
    return {"train": (x[:350], y[:350]), "val": (x[350:], y[350:])}


@sweeps.task(
    space={"lr": sweeps.Float(1e-4, 1e-1, log=True), "width": sweeps.Choice([16, 32, 64])},
    metric="val_rmse",
    goal="minimize",
    epochs=27,
    data=load_data,
)
def train(trial: sweeps.Trial) -> None:
    (x, y), (val_x, val_y) = ([each.to(trial.device) for each in trial.data[split]] for split in ("train", "val"))
    width = trial.params["width"]
    model = nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, 1)).to(trial.device)
    optimizer = torch.optim.AdamW(model.parameters(), trial.params["lr"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trial.last_epoch)
    for _ in trial.epochs(model=model, optimizer=optimizer, schedule=schedule):
        for rows in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()
        with torch.no_grad():
            trial.report(val_rmse=100 * nn.functional.mse_loss(model(val_x), val_y).sqrt())
