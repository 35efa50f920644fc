"""Seeding, saving and restoring random generators."""

import random
from typing import Any

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class GeneratorState:
    """Adapts a generator, or the module `random` or `numpy.random`, to the `state_dict` protocol."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def state_dict(self) -> Any:
        if isinstance(self.generator, np.random.Generator):
            return self.generator.bit_generator.state
        return self.generator.getstate() if hasattr(self.generator, "getstate") else self.generator.get_state()

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self.generator, np.random.Generator):
            self.generator.bit_generator.state = state
        elif hasattr(self.generator, "setstate"):
            self.generator.setstate(state)
        else:
            self.generator.set_state(state)


def get_global_generators(device: torch.device) -> dict[str, GeneratorState]:
    """Return the global generators that training on `device` uses, by their names in a checkpoint."""
    generators = {"random": random, "numpy": np.random, "torch": torch.default_generator}
    if device.type == "cuda" and torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return {name: GeneratorState(generator) for name, generator in generators.items()}


def get_global_generator_objects() -> list[Any]:
    """Return the objects behind `get_global_generators`. Functions such as `random.random` are their bound methods."""
    methods: list[Any] = [random.random, np.random.rand]
    return [torch.default_generator, *(method.__self__ for method in methods)]
