"""Reports the credentials that a program adds to its environment, so that its output is redacted for them too."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection
from typing import Any


def report_credential_variables(
    keyword_pattern: str, inherited_names: Collection[str], send: Callable[[dict[str, Any]], None]
) -> None:
    """Report those that a wrapper script has exported, and from now on those that `load_dotenv` or others set."""
    putenv, has_keyword = os.putenv, re.compile(keyword_pattern).search

    def report_variables(variables: dict[str, str]) -> None:
        if candidates := {name: value for name, value in variables.items() if has_keyword(name) or "@" in value}:
            with contextlib.suppress(OSError):  # this process has outlived its trial
                send({"environment": candidates})

    def put_and_report(name: Any, value: Any) -> None:
        putenv(name, value)
        report_variables({os.fsdecode(name): os.fsdecode(value)})

    report_variables({name: value for name, value in os.environ.items() if name not in inherited_names})
    os.putenv = put_and_report
