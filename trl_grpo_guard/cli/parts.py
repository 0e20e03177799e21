"""The trainer's arguments that are code, imported and checked before any model loads."""

import inspect
from typing import Any

import trl.rewards
from trl.trainer.utils import get_callable_name

from ..routing.groups import success_column
from ..settings import RunSettings, did_you_mean
from .errors import InputError, naming, shown
from .recipe.calls import call, is_call, path_of, require_callable, resolve
from .recipe.keys import RecipeArguments

REWARD_KEYS = ("reward_funcs", "shadow_reward_funcs", "behavior_funcs")

# The names that `trl grpo` takes, with the arguments that it builds them with.
_SHORT_NAMES: dict[str, dict[str, int] | None] = {
    "accuracy_reward": None,
    "reasoning_accuracy_reward": None,
    "think_format_reward": None,
    "get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256},
}


def build_parts(arguments: RecipeArguments) -> dict[str, Any]:
    """Keyword arguments for the trainer. Those that the recipe does not set are left out."""
    builders = {
        **dict.fromkeys(REWARD_KEYS, _reward),
        **dict.fromkeys(("step_reward_funcs", "tools", "stage_func", "rollout_func"), _function),
        "environment_factory": _environments,
        "checks": _instance,
        "callbacks": _instance,
    }
    parts = {}
    for key, build in builders.items():
        if spec := getattr(arguments, key):
            with naming(key):
                takes_list = key not in ("stage_func", "rollout_func", "environment_factory")
                parts[key] = [build(item) for item in spec] if takes_list else build(spec)
    if arguments.reward_model_name_or_path:
        parts["reward_funcs"] = [arguments.reward_model_name_or_path, *parts.get("reward_funcs", [])]
    return parts


def check_reward_settings(parts: dict[str, Any], args: Any) -> None:
    """The trainer would find these only once the model is loaded. `args` is its config."""
    names, weights = [name_of(func) for func in parts.get("reward_funcs", [])], args.reward_weights
    if weights is not None and len(weights) != len(names):
        raise InputError(f"reward_weights has {len(weights)} values for {len(names)} rewards ({', '.join(names)}).")
    if "environment_factory" not in parts:  # It may bring a reward of its own, whose name only the trainer learns.
        success_column(RunSettings.of(args), names)


def name_of(func: Any) -> str:
    """The name under which TRL logs a reward."""
    return func.split("/")[-1] if isinstance(func, str) else get_callable_name(func)


def _function(spec: Any) -> Any:
    function = resolve(spec)
    require_callable(function, spec)
    return function


def _reward(spec: Any) -> Any:
    if not isinstance(spec, str) or "." in spec or ":" in spec:
        return _function(spec)
    if spec not in _SHORT_NAMES:
        raise InputError(
            f"{shown(spec)} is neither a dotted path nor one of {', '.join(_SHORT_NAMES)}."
            f"{did_you_mean(spec, [*_SHORT_NAMES])}"
        )
    function, settings = getattr(trl.rewards, spec), _SHORT_NAMES[spec]
    return function(**settings) if settings else function


def _environments(spec: Any) -> Any:
    if isinstance(spec, dict) and not is_call(spec):
        return {str(name): _function(item) for name, item in spec.items()}
    return _function(spec)


def _instance(spec: Any) -> Any:
    found = resolve(spec)
    return call(found, path_of(spec)) if inspect.isclass(found) else found
