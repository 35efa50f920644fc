import torch

import sweeps


@sweeps.task(space={"lr": sweeps.Float(0.01, 0.3, log=True)}, metric="loss", goal="minimize", epochs=4, eta=2)
def train(trial):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), trial.params["lr"], momentum=0.5)
    for _ in trial.epochs(model=model, optimizer=optimizer):
        optimizer.zero_grad()
        (model(torch.ones(1, 1)) - 2).square().sum().backward()
        optimizer.step()
        trial.report(loss=(model.weight.item() - 2) ** 2)
