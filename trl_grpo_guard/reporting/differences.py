"""The settings in which runs differ."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from ..core.settings import GuardSettings
from .redaction import without_secrets

_GUARD_DEFAULTS = {field.name: field.default for field in fields(GuardSettings)}
_PLACES_AND_NAMES = (
    "_dir",
    "_path",
    "run_name",
    "experiment_name",
    "hub_model_id",
    "resume_from_checkpoint",
    "local_rank",
)
_MODEL = ("_name_or_path", "model_name_or_path")


def differing_settings(runs: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, object]]:
    """For each setting, its value in each run that has one.

    A run may lack a setting because it is of another release, so that is no difference. But a run that lacks one of
    the guard's has its default.
    """
    sides = {run: dict(_flat(without_secrets(settings))) for run, settings in runs.items()}
    differences = {}
    for name in sorted({name for side in sides.values() for name in side}):
        values = {run: side[name] for run, side in sides.items() if name in side}
        default = [_GUARD_DEFAULTS[name]] if name in _GUARD_DEFAULTS and len(values) < len(sides) else []
        compared = [*values.values(), *default]
        if _matters(name) and any(value != compared[0] for value in compared):
            differences[name] = {run: _shown(value) for run, value in values.items()}
    return differences


def _matters(name: str) -> bool:
    return name in _MODEL or not (name.startswith("_") or name.endswith(_PLACES_AND_NAMES))


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """verl nests its settings. TRL's `*_kwargs` are one setting each, and `None` where they are not given."""
    for name, value in settings.items():
        if isinstance(value, dict) and not str(name).endswith(("_kwargs", "_config")):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _shown(value: Any) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
