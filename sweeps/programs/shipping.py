"""Selects the files of a program's project that are sent to cluster nodes."""

import collections
import itertools
import os
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

from sweeps.credentials import contains_credential
from sweeps.redaction import Redactor
from sweeps.tasks.sources import collect_source_files

SHELL_SUFFIXES = (".sh", ".bash")
_CREDENTIAL_PATH = re.compile(r"(?i)secret|credential|passw(or)?d|api.?key|service.?account|kubeconfig")
# These words also occur in the names of ordinary files. A directory named `env` is usually a Hydra config group.
_SUSPECT_PATH = re.compile(
    r"(?i)(^|[/_.-])((token|keys?|creds|o?auth|login)[/_.-]|(env|envrc|environ|kaggle)([_.-][^/]*)?$)"
    r"|(^|[/_.-])tokens[/_.-](?!.*py$)"
)
_DEFINITION = re.compile(rb"^\s*(def|class) ", re.MULTILINE)


def list_git_paths(root: Path, arguments: Sequence[str], names: Collection[str] = ()) -> set[str]:
    """Run git with `names` on its standard input. The result is empty without git or outside a repository."""
    try:
        request = b"\0".join(map(os.fsencode, names))
        result = subprocess.run(["git", *arguments, "-z"], cwd=root, input=request, capture_output=True)
    except FileNotFoundError:
        return set()
    return set(map(os.fsdecode, result.stdout.split(b"\0")))


def find_program_files(root: Path, files: Mapping[str, bytes], command: Sequence[str]) -> set[str]:
    """Return the script that `command` runs, the Python files that it or its shell scripts name, and their imports."""
    scripts = [
        name
        for previous_word, name in itertools.pairwise(["", *command])
        if name in files and not previous_word.startswith("--")
        if name.endswith((".py", *SHELL_SUFFIXES)) or files[name].startswith(b"#!")
    ]
    paths_by_basename = collections.defaultdict(set)  # a shell script may change directory, or write $HERE/train.py
    for name in files:
        paths_by_basename[PurePosixPath(name).name].add(name)
    found, visited, pending = set(scripts[:1]), set[str](), [" ".join(command)]
    while pending:
        text = pending.pop()
        names = {name for word in {*re.findall(r"[\w.-]+", text), *command} for name in paths_by_basename.get(word, ())}
        for module in re.findall(r"\s-m\s+([\w.]+)", text):
            names |= {module.replace(".", "/") + suffix for suffix in (".py", "/__main__.py")} & files.keys()
        for name in names - visited:
            visited.add(name)
            if name.endswith(".py"):
                found |= collect_source_files(root / name, root, []).keys()
            elif name.endswith(SHELL_SUFFIXES) or name in scripts:
                pending.append(re.sub(r"(?m)^[ \t]*#.*", "", files[name].decode(errors="replace")))
    return found


def may_hold_credential(name: str, content: bytes, redactor: Redactor, *, is_tracked: bool) -> bool:
    """Judge a file by its path and content. For one that git tracks, the path must suggest a credential."""
    is_python = PurePosixPath(name).suffix == ".py"
    is_logic = is_python and bool(_DEFINITION.search(content))  # such as env.py with a simulator, unlike constants
    is_suspect = bool(_CREDENTIAL_PATH.search(name) or _SUSPECT_PATH.search(name))
    if is_tracked and not is_suspect:
        return False
    if not is_logic and (_CREDENTIAL_PATH.search(name) or (is_suspect and not is_tracked)):
        return True
    return redactor.contains_secret(content) or contains_credential(
        content.decode(errors="replace"), is_python=is_python
    )
