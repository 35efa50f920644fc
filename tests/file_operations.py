"""Generates the file operations of the differential test's scripts.

Each operation reads the number that a path holds, adds the trial's `x`, and writes it back. The loss includes every
number read, so a trial that sees another's file, or misses its own, reports a different loss than a plain run.
"""

import importlib.util
import random
from dataclasses import dataclass
from pathlib import Path

LARGE_FILE_BYTES = 1_500_000
DATA_SET_FILE_COUNT = 1100
PRELUDE = """
import contextlib, os, pickle, shutil, sqlite3, subprocess, sys, tempfile
from pathlib import Path
import numpy, torch

x = float(sys.argv[1].partition("=")[2])

def append_text(path):
    with open(path, "a") as file:
        print("", x, file=file)
    return sum(map(float, Path(path).read_text().split()))

def append_in_shell(path):
    subprocess.run(["sh", "-c", 'echo " $1" >> "$0"', path, str(x)], check=True)
    return sum(map(float, subprocess.check_output(["cat", path]).split()))

def rewrite_text(path):
    value = x + (sum(map(float, Path(path).read_text().split())) if os.path.exists(path) else 0)
    Path(path).write_text(str(value))
    return value

def replace_atomically(path):
    value = x + (sum(map(float, Path(path).read_text().split())) if os.path.exists(path) else 0)
    descriptor, temporary_path = tempfile.mkstemp(dir=os.path.dirname(path) or ".")
    os.write(descriptor, str(value).encode())
    os.close(descriptor)
    os.replace(temporary_path, path)
    return value

def save_with_numpy(path):
    value = x + (numpy.loadtxt(path).sum() if os.path.exists(path) else 0)
    numpy.array([value]).tofile(path, sep=" ")
    return float(value)

def is_initial_text(path):
    return os.path.exists(path) and Path(path).read_bytes().startswith(b"1 ")

def save_with_torch(path):
    value = x + (torch.load(path) if os.path.exists(path) and not is_initial_text(path) else 0)
    torch.save(value, str(path))
    return value

def insert_with_sqlite(path):
    if is_initial_text(path):
        os.truncate(path, 0)
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("create table if not exists results (value)")
        connection.execute("insert into results values (?)", [x])
        return connection.execute("select sum(value) from results").fetchone()[0]

def update_with_h5py(path):
    import h5py
    with h5py.File(path, "w" if is_initial_text(path) else "a") as file:
        file.attrs["value"] = value = x + float(file.attrs.get("value", 0))
    return value

def archive_directory(name):
    os.makedirs(name, exist_ok=True)
    os.rename(name, f"{name}-{len(os.listdir())}")
    os.mkdir(name)
    return len(os.listdir(name))

def clear_directory(name):
    entry_count = len(os.listdir(name))
    shutil.rmtree(name)
    os.mkdir(name)
    Path(name, str(x)).touch()
    return entry_count

def clear_directory_in_shell(name):
    entry_count = len(os.listdir(name))
    subprocess.run(f"rm -rf {name}/* && touch {name}/{x}", shell=True, check=True)
    return entry_count

def create_parent(path):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return path
"""
WRITERS = [
    "append_text",
    "append_in_shell",
    "rewrite_text",
    "replace_atomically",
    "save_with_numpy",
    "save_with_torch",
    "insert_with_sqlite",
    *(["update_with_h5py"] if importlib.util.find_spec("h5py") else []),
]
DIRECTORIES = [".", "out/deep", ".hidden", "data", "cache", "images", "../results", "../data"]
PATH_EXPRESSIONS = ["{!r}", "{!r}", "Path(__file__).parent / {!r}", "Path({!r}).resolve()"]
DIRECTORY_OPERATIONS = ["archive_directory", "clear_directory", "clear_directory_in_shell"]


@dataclass
class FileOperations:
    """Lines of Python that add to the variable `total`, and the project's initial files by relative path."""

    setup: list[str]
    epoch: list[str]
    initial_files: dict[str, str]


def generate_file_operations(rng: random.Random) -> FileOperations:
    operations = FileOperations([], [], {f"images/{index}.png": "" for index in range(DATA_SET_FILE_COUNT)})
    for index, writer in enumerate(rng.sample(WRITERS, 6)):
        path = str(Path(rng.choice(DIRECTORIES), f"file-{index}"))
        if size := rng.choice([0, 0, 10, LARGE_FILE_BYTES]):
            operations.initial_files[path] = "1".ljust(size)
        expression = rng.choice(PATH_EXPRESSIONS[:3] if path.startswith("../results") else PATH_EXPRESSIONS)
        lines = rng.choice([operations.setup, operations.epoch, operations.epoch])
        lines.append(f"total += {writer}(create_parent({expression.format(path)}))")
    operations.initial_files |= {f"logs/{index}/log": "" for index in range(rng.choice([2, DATA_SET_FILE_COUNT]))}
    operations.setup.append(f"total += {rng.choice(DIRECTORY_OPERATIONS)}('logs')")
    return operations
