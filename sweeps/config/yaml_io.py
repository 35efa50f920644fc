"""Reading and writing YAML in W&B's dialect, with limits on size, depth and alias expansion."""

import copy
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sweeps.errors import InputError

MAX_FILE_BYTES = 2_000_000
MAX_DEPTH = 30
MAX_VALUE_COUNT = 100_000  # after alias expansion
_TAG_PREFIX = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """YAML 1.1, except that dates and `=` are strings, an anchor can be redefined, and a key cannot be repeated."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.flow_level and self.peek() == "\t":  # PyYAML rejects tab-indented JSON, which is valid YAML
            self.forward()
            super().scan_to_next_token()

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag in (f"{_TAG_PREFIX}timestamp", f"{_TAG_PREFIX}value") else tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            self.anchors.pop(self.peek_event().anchor, None)
        return super().compose_node(parent, index)

    def compose_mapping_node(self, anchor: Any) -> Any:
        mapping = super().compose_mapping_node(anchor)
        keys = set()
        for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
            if (key.tag, key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"found duplicate key {key.value!r}", problem_mark=key.start_mark)
            keys.add((key.tag, key.value))
        return mapping


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader` would read as numbers."""


# PyYAML's own float pattern requires a decimal point and a signed exponent, which makes `1e-3` a string.
_EXPONENT_FLOAT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
yaml.add_implicit_resolver(f"{_TAG_PREFIX}float", _EXPONENT_FLOAT, "-+0123456789", Loader=_Loader, Dumper=_Dumper)


@dataclass
class _NodeSize:
    anchor: str | None
    value_count: int
    depth: int = 0


def _check_limits(content: bytes) -> None:
    """Measure the document on the event stream, before any alias is expanded."""
    open_nodes = [_NodeSize(None, 0)]
    anchored_nodes: dict[str | None, _NodeSize] = {}
    for event in yaml.parse(content, _Loader):
        assert event.start_mark
        location = f"line {event.start_mark.line + 1}"
        node = _NodeSize(None, 0)
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(_NodeSize(event.anchor, 1))
            anchored_nodes.pop(event.anchor, None)
        elif isinstance(event, yaml.CollectionEndEvent):
            node = open_nodes.pop()
            node.depth += 1
            anchored_nodes[node.anchor] = node
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored_nodes:
                raise InputError(f"{location}: the alias *{event.anchor} is undefined or recursive.")
            node = anchored_nodes[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            node = anchored_nodes[event.anchor] = _NodeSize(event.anchor, 1 + len(event.value) // 100)
        parent = open_nodes[-1]
        parent.value_count += node.value_count
        parent.depth = max(parent.depth, node.depth)
        if len(open_nodes) - 1 + parent.depth > MAX_DEPTH:
            raise InputError(f"{location}: nested more than {MAX_DEPTH} deep. Flatten it.")
        if parent.value_count > MAX_VALUE_COUNT:
            raise InputError(f"{location}: more than {MAX_VALUE_COUNT:,} values after alias expansion. Use ranges.")


def _suggest_fix(problem: str, content: bytes) -> str:
    """Name the characters that are common in pasted text and hard to identify from the parser's message."""
    if "\\t" in problem:
        return " Indent with spaces, not tabs."
    if "'`'" in problem:
        return " Remove the backticks, such as a code fence's."
    for line_number, line in enumerate(content.splitlines(), 1):
        if "\N{NO-BREAK SPACE}".encode() in line:
            return f" Line {line_number} has a no-break space; replace it with a regular space."
    return ""


@functools.lru_cache(maxsize=2)  # a command reads its sweep file and its --space file several times
def _parse_yaml(content: bytes) -> Any:
    _check_limits(content)
    return yaml.load(content, _Loader)


def read_yaml(path: Path) -> Any:
    """Parse the file at `path`. The message of an InputError gives the line, and the caller adds the path."""
    if not path.exists() or path.is_dir():
        raise InputError("there is no such file.")
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"larger than {MAX_FILE_BYTES:,} bytes. Use ranges instead of long lists.")
    try:
        return copy.deepcopy(_parse_yaml(content))
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
            location = f"line {mark.line + 1}, column {mark.column + 1}"
            raise InputError(f"{location}: {error.problem}.{_suggest_fix(str(error.problem), content)}") from None
        first_line = str(error).partition("\n")[0]
        raise InputError(f"not YAML in UTF-8 ({first_line}).") from None


def dump_yaml(document: Any, *, sort_keys: bool = False) -> str:
    """Serialize `document` so that both `read_yaml` and W&B read it back unchanged."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=sort_keys)
