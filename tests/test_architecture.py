"""The import rules of docs/architecture.md."""

import ast
import graphlib
import re

import pytest
from support import ROOT

FILES = [ROOT / "cli.py", *(p for top in ("sweeps", "models", "data_modules") for p in (ROOT / top).rglob("*.py"))]
# A module imports only from its own layer and earlier ones. Its layer is the longest prefix of its name.
LAYERS = [
    "tracebacks", "errors", "credentials", "redaction", "console", "space", "config.options", "programs.site", "system",
    "tasks", "storage", "protocol", "storage.recorder", "storage.writer", "search", "config", "trial", "worker",
    "programs", "executors", "export", "reporting", "integrations", "classification", "commands", "command_line",
]  # fmt: skip


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("imported", "allowed_in"),
    [
        (r"ray\b", r"sweeps/executors/ray/"),
        (r"wandb", r"sweeps/integrations/wandb/"),
        (r"sweeps\.integrations\.wandb", r"sweeps/integrations/wandb/"),
        (r"sweeps\.classification", r"(sweeps/classification/|models/|data_modules/|cli\.py)"),
        (r"labsweep\.models", r"models/"),
        (r"labsweep\.data_modules", r"(models/|data_modules/|cli\.py)"),
        (r"(torch|os|pathlib|io|socket|subprocess)\b", r"(?!sweeps/(search/|executors/tuner))"),
    ],
)
def test_restricted_imports(imported, allowed_in):
    importers = [
        p.relative_to(ROOT).as_posix() for p in FILES if any(re.match(imported, name) for name in iter_imports(p))
    ]
    assert importers and [path for path in importers if not re.match(allowed_in, path)] == []


def get_layer_index(module_name):
    return LAYERS.index(max((layer for layer in LAYERS if f"{module_name}.".startswith(f"sweeps.{layer}.")), key=len))


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def test_no_module_imports_from_a_later_layer():
    upward = [
        (get_module_name(path), name)
        for path in (ROOT / "sweeps").rglob("*.py")
        for name in iter_imports(path)
        if name.startswith("sweeps.") and get_layer_index(name) > get_layer_index(get_module_name(path))
    ]
    assert upward == []


def test_there_is_no_import_cycle():
    paths = {get_module_name(path): path for path in (ROOT / "sweeps").rglob("*.py")}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in iter_imports(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == paths.keys()


def test_no_private_part_of_ray_is_used():
    for path in (ROOT / "sweeps/executors").rglob("*.py"):
        assert [name for name in iter_imports(path) if name.startswith("ray") and "._" in name] == []
        private = [
            n
            for n in ast.walk(ast.parse(path.read_text()))
            if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)
        ]
        assert [ast.unparse(node) for node in private if ast.unparse(node.value) not in ("self", "super()")] == []
