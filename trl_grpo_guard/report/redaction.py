"""Takes credentials out of a run's settings, which are stored and shown."""

import re
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

_SECRET_NAME = re.compile(r"(token|key|auth|headers|cookies?)$|secret|passw|credential|authorization", re.IGNORECASE)
_URL = re.compile(r"(\w+://)(?:[^/\s]*@)?([^?\s]*)\S*")  # A login comes before the host, and a signature in the query.


def without_secrets(value: Any) -> Any:
    """An object's text may quote anything, so only its type is kept."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item) for name, item in value.items() if not _is_secret(str(name), item)}
    if isinstance(value, list | tuple | set | frozenset):
        return [without_secrets(item) for item in value]
    if isinstance(value, Enum):
        return without_secrets(value.value)
    if isinstance(value, str | PurePath) or type(value).__name__ in ("dtype", "device"):
        return _URL.sub(r"\1\2", str(value))
    if hasattr(value, "tolist"):
        return without_secrets(value.tolist())
    return value if value is None or isinstance(value, int | float) else f"<{type(value).__name__}>"


def _is_secret(name: str, value: Any) -> bool:
    return not isinstance(value, bool) and _SECRET_NAME.search(name) is not None
