"""The search spaces of labsweep and its peers."""

from typing import Any

WIDTHS = [2**power for power in range(9)]
# Lists are choices and tuples are log ranges. "tutorial" is the space of PyTorch's Ray Tune tutorial.
SPACES: dict[str, dict[str, Any]] = {
    "empty": {"lr": (1e-4, 1e-1)},
    "softmax": {"lr": (1e-4, 1e-1), "batch_size": [32, 64, 128, 256]},
    "tutorial": {"lr": (1e-4, 1e-1), "batch_size": [2, 4, 8, 16], "hidden1": WIDTHS, "hidden2": WIDTHS},
}
# The workloads of same_code.py: the recipe in plain_script.py, and whether that file runs as a program.
SAME_CODE = {"loop": ("mlp", False), "script": ("mlp", True), "cnn": ("cnn", False), "loader": ("loader", True)}
SCRIPT_SPACE = {
    "lr": (1e-5, 1e-1),
    "weight_decay": (1e-4, 1.0),
    "dropout": [0.0, 0.1, 0.2, 0.3, 0.5],
    "width": [64, 128, 256],
    "batch_size": [64, 128, 256],
}
SPACES |= dict.fromkeys(SAME_CODE, SCRIPT_SPACE)
EPOCHS = 10
ETA = 2


def get_schedule(workload: str) -> tuple[int, int]:
    """Return the maximum epoch and the reduction factor. For plain_script.py the factor is 4, both peers' default."""
    return (27, 4) if workload in SAME_CODE else (EPOCHS, ETA)
