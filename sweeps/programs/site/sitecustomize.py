"""Python runs this at start-up. It installs the hooks, and then runs any other `sitecustomize` that it shadows."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

import labsweep_hooks

labsweep_hooks.install_hooks()
_search_path = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize", _search_path)) and _spec.loader:
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
