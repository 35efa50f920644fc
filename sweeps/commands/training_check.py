"""`python -m sweeps.commands.training_check cpu|cuda`: a few training steps, compared with the CPU's."""

import json
import sys

import torch
from torch import nn

from sweeps.system.gpus import recommend_torch_build
from sweeps.trial.gpu_probe import probe_gpu

STEPS = 20


def compute_losses(device: str) -> list[float]:
    torch.manual_seed(0)
    images, labels = torch.randn(64, 3, 16, 16), torch.arange(64) % 4
    images[:, 0] += labels[:, None, None] / 2
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    model, losses = nn.Sequential(*layers).to(device), []
    for _ in range(STEPS):
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()  # type: ignore[no-untyped-call,unused-ignore]
        for weight in model.parameters():  # torch's optimizers take seconds to import
            weight.data -= 0.3 * weight.grad  # type: ignore[operator]
        losses.append(loss.item())
    return losses


def check_training(device: str) -> tuple[bool, str]:
    name = f"torch {torch.__version__}"
    if device == "cuda":
        if not torch.cuda.is_available():
            return False, f"{name} cannot use it. {recommend_torch_build()}"
        probe = probe_gpu()
        if failure := probe.failure:
            remedy = "" if failure.cause == "torch_build" else ". Check with nvidia-smi which processes use it."
            return False, failure.error + remedy
        assert probe.gpu_memory
        name = f"{torch.cuda.get_device_name()}, {probe.gpu_memory.free_bytes / 1e9:.1f} GB free"
        name += ", exclusive mode" if probe.is_exclusive else ""
    expected, actual = compute_losses("cpu"), compute_losses(device)
    if not actual[-1] < actual[0] or not torch.allclose(torch.tensor(actual), torch.tensor(expected), rtol=0.02):
        return False, (
            f"{name}: the loss went from {actual[0]:.3f} to {actual[-1]:.3f}, and on the CPU to {expected[-1]:.3f}. "
            "Reinstall torch; if that does not help, leave this device out."
        )
    comparison = "" if device == "cpu" else ", as on the CPU"
    return True, f"{name}: {STEPS} steps took the loss from {actual[0]:.3f} to {actual[-1]:.3f}{comparison}"


if __name__ == "__main__":
    print(json.dumps(check_training(sys.argv[1])))
