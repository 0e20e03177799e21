"""Reads from a finding's own words the settings that it tells the user to make."""

import ast
import copy
import re

from trl_grpo_guard import GuardedGRPOConfig
from trl_grpo_guard.objective.loss import refuse_impossible_objective
from trl_grpo_guard.settings import RunSettings, refuse_rollbacks_without_checkpoints

_SETTING = r"(\w+)=('\w+'|True|False|\d+(?:\.\d+)?(?:e-?\d+)?)"


def settings_in(fix):
    """One dict for each "set a=1 with b=2" in the text."""
    choices = [match[0] for match in re.finditer(rf"\b(?:[Ss]et|or) {_SETTING}(?: (?:with|and) {_SETTING})*", fix)]
    return [{name: ast.literal_eval(value) for name, value in re.findall(_SETTING, choice)} for choice in choices]


def as_told(options, found):
    """Remove each setting that the finding names from the place that it names, and set what it says to set."""
    options = dict(options)
    for setting, place in found.evidence.get("settings", {}).items():
        name = setting.partition("=")[0]
        if place == "generation_kwargs":
            options[place] = {key: value for key, value in options[place].items() if key != name}
        elif place == "the training arguments":
            del options[name]
        elif place == "the model's generation_config":
            setattr(options["model"].generation_config, name, None)
    return options | next(iter(settings_in(found.fix)), {})


def assert_fixes_are_accepted(trainer):
    for settings in (choice for found in trainer.findings for choice in settings_in(found.fix)):
        assert settings.keys() <= GuardedGRPOConfig.__dataclass_fields__.keys()
        args = copy.copy(trainer.args)
        vars(args).update(settings)
        args.beta = args.beta or 0.05 * settings.get("adaptive_beta", 0)
        refuse_impossible_objective(args, RunSettings.of(args))
        refuse_rollbacks_without_checkpoints(args, RunSettings.of(args))
