"""Makes a fix one that its reader can apply."""

import re
from dataclasses import fields, replace

from ..core.facts import Evidence, RunFacts
from ..core.findings import Finding
from ..core.settings import GuardSettings

_SETTING = re.compile(rf"\b({'|'.join(item.name for item in fields(GuardSettings))})\b")


def say_where_settings_are(finding: Finding, facts: RunFacts) -> Finding:
    """Someone who changed one import, or added a callback, has a config that lacks the guard's settings."""
    if isinstance(facts.args, GuardSettings) or not (names := list(dict.fromkeys(_SETTING.findall(finding.fix)))):
        return finding
    place = (
        "GuardedGRPOConfig, in place of GRPOConfig"
        if Evidence.MODEL in facts.evidence
        else "GuardedGRPOTrainer and GuardedGRPOConfig"
    )
    return replace(finding, fix=f"{finding.fix} For {' and '.join(names)}, use {place}.")
