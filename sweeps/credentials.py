"""Recognises credentials: by a variable's name and value, and in the text of a file."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

MIN_SECRET_LENGTH, MIN_PASSWORD_LENGTH, MIN_RANDOM_TOKEN_LENGTH = 8, 6, 16

# Every credential name contains one of these. It is a quick filter; `is_credential_name` decides.
KEYWORD_PATTERN = re.compile(r"(?i)key|token|secret|pass|pwd|cred|auth|cookie|webhook|jwt|bearer|_pat\b|_sas\b")
URL_PASSWORD_PATTERN = re.compile(r"://[^\s/:@\"']{0,256}:([^\s/\"']{1,256})@")

# These apply to names in the form of `_normalize_name`.
_PASSWORD_NAME = re.compile(r"(PASSW(OR)?D|PASSPHRASE|SECRETS?|_PASS|[A-Z]_PWD)\d*_")
_CREDENTIAL_NAME = re.compile(
    r"(TOKEN|(API|ACCESS|SECRET|PRIVATE|AUTH)_?(KEY|TOKEN)S?|CREDENTIALS?|WEBHOOK"
    r"|_(KEY|CREDS|O?AUTH|AUTHORIZATION|PAT|SAS|JWT|BEARER|COOKIE))\d*_"
)
_SETTING_NAME = re.compile(
    r"_(FILE|PATH|DIR|SOCK|MODE|TYPE|NAME|HOST|USER|USERNAME|METHOD|PROVIDER|BACKEND|REGION|FORMAT|COLUMN)_$"
    r"|(?<!WEBHOOK)_(URL|URI|ENDPOINT)_$"
    r"|_(PAD|EOS|BOS|UNK|SEP|CLS|MASK|START|END|STOP|SPECIAL)_TOKEN_"
    r"|_(PUBLIC|METRIC|MONITOR|SORT|GROUP|LABEL|TARGET|TEXT|IMAGE|DATA|DATASET|MODEL|CACHE|PARTITION)_KEY_"
)
# In source files these mostly name a dictionary key or a tokenizer's token.
_AMBIGUOUS_NAME = re.compile(r"(?<!API)(?<!ACCESS)(?<!SECRET)(?<!PRIVATE)(?<!WANDB)_KEY_$|^_(TOKEN|AUTH|PAT)_$")

_SETTING_VALUE = re.compile(r"(?i)(dis|en)abled|default|required|optional|<[^<>]*>|\[\w*\]|\$\{?\w+\}?")
_NUMBER = re.compile(r"[-+]?\d{1,15}(\.\d*)?([eE][-+]?\d{1,3})?")
_FILE_PATH = re.compile(r"(~|\.\.?)/.*|[\w./-]+\.(json|pem|crt|txt|ya?ml|toml|ini|sock)")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?:(--[\w-]{1,64}+)[ =]|([\w-]{1,64}+)["']?\]?(?::\ ?str)?[ \t]*[:=,][ \t]*)"""
    r"""(?=(["']?)(?:(?:Bearer|Basic)\ )?([^\s"'&;,]{1,4096}))"""
)
_URL_TOKEN = re.compile(rf"://([\w%-]{{{MIN_RANDOM_TOKEN_LENGTH},}}):?@")
_TOKEN = re.compile(rf"[\w+/=.-]{{{MIN_RANDOM_TOKEN_LENGTH},}}")
_KNOWN_TOKEN_FORMAT = re.compile(
    r"PRIVATE KEY-----|\b(hf_[A-Za-z0-9]{30}|gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{30}|glpat-[\w-]{20}"
    r"|sk-[\w-]{32}|xox[abprs]-[\w-]{20}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{30}"
    r"|wandb login( --\w+)* [0-9a-f]{40})|hooks\.slack\.com/services/\w"
)


def _normalize_name(name: str) -> str:
    """Convert `apiKey`, `--api-key` or `api.key` to `_API_KEY_`."""
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    return f"_{'_'.join(words).upper()}_"


def is_credential_name(name: str) -> bool:
    """Whole words count: `HF_TOKEN` is one, while `MAX_TOKENS`, `KEYBOARD` and `TOKEN_FILE` are not."""
    name = _normalize_name(name)
    return bool(_PASSWORD_NAME.search(name) or _CREDENTIAL_NAME.search(name)) and not _SETTING_NAME.search(name)


def _is_path(value: str) -> bool:
    """A base64 key may also start with a slash, so an absolute path must start with an existing directory."""
    root = Path(*Path(value).parts[:2])
    return bool(_FILE_PATH.fullmatch(value)) or (root.is_absolute() and os.path.isdir(root))  # noqa: PTH112


def is_secret(name: str, value: str) -> bool:
    """Whether `value`, given under `name`, is a credential and not a flag, a number, a path or a placeholder."""
    if not KEYWORD_PATTERN.search(name) or not is_credential_name(name):
        return False
    if _SETTING_VALUE.fullmatch(value) or _is_path(value):
        return False
    if _PASSWORD_NAME.search(_normalize_name(name)):
        return len(value) >= MIN_PASSWORD_LENGTH
    return len(value) >= MIN_SECRET_LENGTH and not _NUMBER.fullmatch(value)


def _looks_random(value: str) -> bool:
    return bool(_TOKEN.fullmatch(value)) and len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", value)) >= 3


def _find_assigned_secrets(text: str, *, require_quotes: bool = False) -> Iterator[str]:
    """Yield the secret of each `name=value`, `name: value` or `--name value` in `text`."""
    for line in filter(KEYWORD_PATTERN.search, text.splitlines()):
        for match in _ASSIGNMENT.finditer(line):
            flag, variable, quote, value = match.groups()
            name = flag or variable
            if (require_quotes and not quote) or value[0] in "${<[(%" or not is_secret(name, value):
                continue
            is_ambiguous = "," in match[0] or _AMBIGUOUS_NAME.search(_normalize_name(name))
            if not is_ambiguous or _looks_random(value):
                yield value


def find_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Map each secret to the name of its variable. A URL or a connection string may hold one under any name."""
    secrets: dict[str, str] = {}
    for name, value in sorted(variables.items()):
        values = [*_find_assigned_secrets(value), *_URL_TOKEN.findall(value)]
        for password in URL_PASSWORD_PATTERN.findall(value):
            values += [form for form in (password, unquote(password)) if len(form) >= MIN_PASSWORD_LENGTH]
        if is_secret(name, value := value.strip()):
            values += [value, *_TOKEN.findall(value)]  # the token of "Bearer TOKEN", or the lines of a PEM key
        secrets |= dict.fromkeys(values, name)
    return secrets


def contains_credential(text: str, *, is_python: bool) -> bool:
    """Whether a source or configuration file has a literal credential. A reference such as `$TOKEN` is none."""
    return bool(
        any(_find_assigned_secrets(text, require_quotes=is_python))
        or any(password[0] not in "${<%" for password in URL_PASSWORD_PATTERN.findall(text))
        or _URL_TOKEN.search(text)
        or _KNOWN_TOKEN_FORMAT.search(text)
    )
