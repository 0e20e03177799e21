"""The settings in which two runs differ."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ..core.settings import GuardSettings
from .redaction import without_secrets

_GUARD_DEFAULTS = {field.name: field.default for field in fields(GuardSettings)}
_PLACES_AND_NAMES = ("_dir", "_path", "run_name", "hub_model_id", "resume_from_checkpoint", "local_rank")


def differing_settings(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each one's name and two values. One that a side lacks counts only as a guard setting away from its default."""
    sides = [without_secrets(side) for side in (ours, theirs)]
    rows = []
    for name in sorted(sides[0].keys() | sides[1].keys()):
        comparable = name in _GUARD_DEFAULTS or all(name in side for side in sides)
        first, second = (side.get(name, _GUARD_DEFAULTS.get(name)) for side in sides)
        if comparable and first != second and not name.startswith("_") and not name.endswith(_PLACES_AND_NAMES):
            rows.append((name, _shown(sides[0], name), _shown(sides[1], name)))
    return rows


def _shown(settings: Mapping[str, Any], name: str) -> str:
    value = settings.get(name, "not set")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
