"""Hyperparameter sweeps for PyTorch. The public names in `__init__.pyi` are imported on first use."""

import lazy_loader

IS_LABSWEEP = True  # W&B has a package of the same name

__getattr__, __dir__, _public_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _public_names if not name.endswith("Callback")]  # the callbacks need extras
