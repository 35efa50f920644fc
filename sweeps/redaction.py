"""Replaces secrets with `[VARIABLE_NAME]` in the text that labsweep stores, prints or uploads.

A process redacts the secrets of its own environment, so text is redacted both on the node where it arises and in the
driver. As a program, `python -m sweeps.redaction` is a filter from standard input to standard output.
"""

import base64
import contextlib
import functools
import html
import io
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any
from urllib.parse import quote, quote_plus

from sweeps.credentials import URL_PASSWORD_PATTERN, find_secrets
from sweeps.errors import SweepError

# The start or end of a secret that other code has truncated is redacted from this length.
MIN_FRAGMENT_LENGTH = 12
# The free-text fields of journal records. Parameters and metrics are data, and are never changed.
TEXT_FIELDS = frozenset(("error", "doubt", "unsaved", "notice", "notes", "user_attrs"))

_URL_PASSWORD = re.compile(URL_PASSWORD_PATTERN.pattern.encode())
_UNFINISHED_URL = re.compile(rb"://[^\s/\"']{0,512}\Z")
_ESCAPES: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'"{text}')[2:-1],  # inside a string that has both kinds of quote
    lambda text: ascii(text)[1:-1],
    lambda text: repr(_encode_text(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    lambda text: quote(_encode_text(text)),
    lambda text: quote(_encode_text(text), safe=""),
    lambda text: quote_plus(_encode_text(text)),
    lambda text: text.replace("'", "'\"'\"'"),  # shlex.quote
    html.escape,
)
_registered_secrets: dict[str, str] = {}


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _get_encoded_forms(secret: str) -> set[bytes]:
    """The secret as it is, escaped once or twice, and in base64 at each alignment, as in a Basic auth header."""
    escaped = {escape(secret) for escape in _ESCAPES}
    forms = {_encode_text(escape(text)) for text in escaped for escape in _ESCAPES[:6]}
    with contextlib.suppress(UnicodeError):
        forms.add(secret.encode(errors="surrogateescape"))  # the variable's bytes, where the locale cannot decode them
    for offset in range(3):
        content = _encode_text(secret)[offset:]
        if len(encoded := base64.b64encode(content[: len(content) // 3 * 3])) >= MIN_FRAGMENT_LENGTH:
            forms.add(encoded)
    return forms


def _find_all(content: bytes, needle: bytes, start: int = 0) -> Iterator[int]:
    while (start := content.find(needle, start)) >= 0:
        yield start
        start += 1


def _count_common_prefix(first: bytes, second: bytes) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


class Redactor:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        """`secrets` maps each value to the name that replaces it."""
        self._labels = {
            form: _encode_text(f"[{name}]") for secret, name in secrets.items() for form in _get_encoded_forms(secret)
        }

    @property
    def has_secrets(self) -> bool:
        return bool(self._labels)

    def contains_secret(self, content: bytes) -> bool:
        return any(form in content for form in self._labels)

    def find_spans(self, content: bytes) -> list[tuple[int, int, bytes]]:
        """Return (start, end, replacement) for each secret or fragment of one, in order and without overlaps."""
        spans = []
        for form, label in self._labels.items():
            # A URL or a JSON document starts like many others, so only all of it counts.
            length = len(form) if form.startswith((b"http", b"{", b"-----")) else MIN_FRAGMENT_LENGTH
            for start in _find_all(content, form[:length]):
                spans.append((start, start + _count_common_prefix(content[start : start + len(form)], form), label))
            for start in _find_all(content, form[-length:]) if len(form) > length else ():
                end = start + length
                preceding = content[max(0, end - len(form)) : end]
                spans.append((end - _count_common_prefix(preceding[::-1], form[::-1]), end, label))
        spans += [
            (*match.span(1), b"[password]")
            for match in _URL_PASSWORD.finditer(content)
            if not re.fullmatch(rb"\[\w+\]", match[1])
        ]
        merged: list[tuple[int, int, bytes]] = []
        for start, end, label in sorted(spans, key=lambda span: (span[0], -span[1])):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1]), merged[-1][2]
            else:
                merged.append((start, end, label))
        return merged

    def redact_bytes(self, content: bytes) -> bytes:
        pieces, index = [], 0
        for start, end, label in self.find_spans(content):
            pieces += [content[index:start], label]
            index = end
        return b"".join([*pieces, content[index:]])

    def redact_text(self, text: str) -> str:
        return self.redact_bytes(_encode_text(text)).decode(errors="surrogatepass")

    def redact_values(self, value: Any) -> Any:
        """Redact the strings in nested lists, tuples and dictionaries. Keys and numbers are unchanged."""
        if isinstance(value, str):
            return self.redact_text(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.redact_values, value))
        if type(value) is not dict:
            return self.redact_bytes(value) if isinstance(value, bytes) else value
        if "_medium" not in value or "content" not in value:
            return {key: self.redact_values(inner) for key, inner in value.items()}
        content = value["content"]  # a logged file in base64, of which only HTML is text
        if value["_medium"] == "Html":
            content = base64.b64encode(self.redact_bytes(base64.b64decode(content))).decode()
        return value | {"content": content, "caption": self.redact_values(value.get("caption"))}

    def find_unfinished_secret(self, content: bytes) -> int:
        """Return the index from which `content` may continue into a secret, or its length if it cannot."""
        url = _UNFINISHED_URL.search(content, max(0, len(content) - 515))
        index = url.start() if url else len(content)
        for form in self._labels:
            candidates = _find_all(content, form[:1], max(0, len(content) - len(form) + 1))
            index = min(index, next((start for start in candidates if form.startswith(content[start:])), index))
        for start, end, _ in self.find_spans(content) if index < len(content) else ():
            if start < index < end:
                return start
        return index

    def strip_partial_secret(self, tail: bytes) -> bytes:
        """For output whose start was discarded: remove the rest of a secret that the cut may have split."""
        lengths = (
            len(form) - start
            for form in self._labels
            for start in _find_all(form, tail[:1], 1)
            if tail.startswith(form[start:])
        )
        return tail[max(lengths, default=0) :]


@functools.lru_cache(maxsize=4)
def _build_redactor(variables: tuple[tuple[str, str], ...], secrets: tuple[tuple[str, str], ...]) -> Redactor:
    return Redactor(find_secrets(dict(variables)) | dict(secrets))


def get_redactor() -> Redactor:
    """For the current environment, which a task may change, and the registered secrets."""
    variables = tuple((name, os.getenv(name, "")) for name in os.environ)  # another thread may remove one
    return _build_redactor(variables, tuple(_registered_secrets.items()))


def get_registered_redactor() -> Redactor:
    """For the registered secrets alone, which a parent process cannot find in its environment."""
    return _build_redactor((), tuple(_registered_secrets.items()))


def register_secrets(secrets: Mapping[str, str]) -> None:
    """Also redact these values in this process from now on. `secrets` maps each to the name that replaces it."""
    _registered_secrets.update(secrets)


def redact_text(text: str) -> str:
    return get_redactor().redact_text(text)


def redact_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a journal record with its `TEXT_FIELDS` redacted."""
    names = [name for name in TEXT_FIELDS & record.keys() if record[name]]
    return {**record, **(get_redactor().redact_values({name: record[name] for name in names}) if names else {})}


class StreamRedactor:
    """Redacts output that arrives in chunks. The end of a chunk is buffered while it may be the start of a secret."""

    def __init__(self, get_current_redactor: Callable[[], Redactor] = get_redactor) -> None:
        self._get_redactor, self._pending = get_current_redactor, b""

    def redact_chunk(self, chunk: bytes, *, is_final: bool = False) -> bytes:
        if not (content := self._pending + chunk):
            return b""
        redactor = self._get_redactor()
        index = len(content) if is_final else redactor.find_unfinished_secret(content)
        self._pending = content[index:]
        return redactor.redact_bytes(content[:index])

    def flush(self) -> bytes:
        return self.redact_chunk(b"", is_final=True)


@io.IOBase.register  # the check for unsaved state treats it as the stream that it wraps
class RedactingWriter:
    """Wraps a text or binary stream. `flush` keeps a possible start of a secret buffered; `drain` writes it."""

    def __init__(self, stream: IO[Any], *, is_text: bool) -> None:
        self._stream, self._is_text = stream, is_text
        self._local = threading.local()  # one buffer per thread: a lock could be held during a fork

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def _write_redacted(self, chunk: bytes, *, is_final: bool) -> None:
        redactor = vars(self._local).setdefault("redactor", StreamRedactor())
        if content := redactor.redact_chunk(chunk, is_final=is_final):
            self._stream.write(content.decode(errors="surrogatepass") if self._is_text else content)

    def write(self, content: Any) -> int:
        if self._is_text and not isinstance(content, str):
            raise TypeError(f"write() argument must be str, not {type(content).__name__}")
        self._write_redacted(_encode_text(content) if self._is_text else bytes(content), is_final=False)
        return len(content)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def drain(self) -> None:
        self._write_redacted(b"", is_final=True)

    def __enter__(self) -> "RedactingWriter":
        return self

    def __exit__(self, *_: object) -> None:
        with self._stream:
            self.drain()


@contextlib.contextmanager
def redact_standard_streams() -> Iterator[None]:
    """Redact what Python code writes to `sys.stdout` and `sys.stderr`."""
    with contextlib.ExitStack() as cleanup:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) and not isinstance(stream, RedactingWriter):
                setattr(sys, name, writer := RedactingWriter(stream, is_text=True))
                cleanup.callback(setattr, sys, name, stream)
                cleanup.callback(writer.drain)
        yield


def _redact_attributes(error: BaseException, redactor: Redactor, visited: set[int]) -> None:
    """Redact in place the arguments and attributes of `error` and of every exception that it refers to."""
    if id(error) in visited:
        return
    visited.add(id(error))
    for name in ("args", "filename", "filename2", "strerror", "msg", "code", *vars(error)):
        with contextlib.suppress(Exception):  # absent, read-only, or an array without a truth value
            if (redacted := redactor.redact_values(value := getattr(error, name))) is not value and redacted != value:
                setattr(error, name, redacted)
    for related in (error.__cause__, error.__context__, *error.args, *getattr(error, "exceptions", ())):
        if isinstance(related, BaseException):
            _redact_attributes(related, redactor, visited)


@contextlib.contextmanager
def redact_output_and_errors() -> Iterator[None]:
    """The boundary of a command or a call of the Python API. An exception keeps its type if it can be redacted."""
    try:
        with redact_standard_streams():
            yield
    except BaseException as error:
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            raise
        _redact_attributes(error, redactor := get_redactor(), set())
        report = "".join(traceback.format_exception(error))
        if redactor.redact_text(report) == report:
            raise
        if isinstance(error, SweepError):  # the secret is in its cause
            raise error from None
        raise SweepError(redactor.redact_text(f"{type(error).__name__}: {error}")) from None


def _filter_standard_input() -> None:
    redactor = StreamRedactor()
    with contextlib.suppress(OSError):  # a pseudoterminal signals its end with EIO
        while chunk := os.read(0, 2**16):
            sys.stdout.buffer.write(redactor.redact_chunk(chunk))
            sys.stdout.buffer.flush()
    sys.stdout.buffer.write(redactor.flush())


if __name__ == "__main__":
    _filter_standard_input()
