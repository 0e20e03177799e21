"""Code that a recipe names: a dotted path, or `{call: PATH, ...}`, `{partial: PATH, ...}` and `{import: PATH}`."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_origin

import trl.rewards

from ..rewards import parameters_of
from ..settings import did_you_mean
from .messages import InputError, Mistakes, naming, running, shown
from .recipe import Recipe, as_type

_KINDS = ("call", "partial", "import")
# The names that `trl grpo` takes for its own rewards, with the arguments that it builds them with.
_SHORT_NAMES: dict[str, dict[str, int]] = {
    "accuracy_reward": {},
    "reasoning_accuracy_reward": {},
    "think_format_reward": {},
    "get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256},
}


def import_code(recipe: Recipe, mistakes: Mistakes) -> dict[str, Any]:
    """Return the trainer's keyword arguments that are code. Those that the recipe does not set are left out.

    What cannot be imported goes to `mistakes`, and its name stands in for it.
    """
    # Modules are found in the working directory, as by `trl grpo`, and last of all beside the recipe.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    if recipe.path:
        sys.path.append(str(recipe.path.resolve().parent))
    importlib.invalidate_caches()
    builders: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("reward_funcs", "shadow_reward_funcs", "behavior_funcs"), _reward),
        **dict.fromkeys(("step_reward_funcs", "tools", "stage_func", "rollout_func"), resolve_function),
        **dict.fromkeys(("checks", "callbacks"), _instance),
        "environment_factory": _environments,
    }

    def built(key: str, spec: Any) -> Any:
        with mistakes.noting(), naming(key):
            return builders[key](spec)
        return path_of(spec).rpartition(".")[2]

    code = {}
    for key in builders:
        spec = getattr(recipe.arguments, key)
        if spec:
            is_single = key in ("stage_func", "rollout_func", "environment_factory")
            code[key] = built(key, spec) if is_single else [built(key, item) for item in spec]
    if recipe.arguments.reward_model_name_or_path:
        code["reward_funcs"] = [recipe.arguments.reward_model_name_or_path, *code.get("reward_funcs", [])]
    return code


def kind_of(spec: Any) -> str | None:
    """Which of `call`, `partial` and `import` the reference has, if any."""
    return next((kind for kind in _KINDS if isinstance(spec, dict) and kind in spec), None)


def path_of(spec: Any) -> str:
    return str(spec[kind_of(spec)] if kind_of(spec) else spec)


def resolve(spec: Any, defer: bool = False) -> Any:
    """Return the object that `spec` names. With `defer`, `call` only binds its arguments, as `partial` does."""
    if isinstance(spec, str):
        return _import(spec)
    kind = kind_of(spec)
    if kind is None or (kind == "import" and len(spec) > 1):
        raise InputError(f"expected a dotted path, or a mapping such as {{call: PATH, ...}}, not {shown(spec)}.")
    path = path_of(spec)
    if kind == "import":
        return _import(path)
    function = resolve_function(path)
    with naming(path):
        bound = functools.partial(function, **_arguments(function, {k: v for k, v in spec.items() if k != kind}))
    if kind == "partial" or defer:
        return bound
    with running(path):
        return bound()


def resolve_function(spec: Any, defer: bool = False) -> Any:
    found = resolve(spec, defer)
    if not callable(found):
        advice = " To bind arguments without calling, write `partial:` for `call:`." if kind_of(spec) else ""
        raise InputError(f"{path_of(spec)} gives a {type(found).__name__}, not a function.{advice}")
    return found


def takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _import(path: str) -> Any:
    parent_path, _, name = path.replace(":", ".").rpartition(".")
    if not parent_path or not name:
        raise InputError(f"{shown(path)} is not a dotted path such as my_module.my_function.")
    with running(f"importing {parent_path}"):
        try:
            # `resolve_name` alone would report a submodule that fails to import as one that does not exist.
            parent = importlib.import_module(parent_path)
        except ModuleNotFoundError as error:
            if "is not a package" not in str(error):
                raise
            parent = pkgutil.resolve_name(parent_path)  # as in my_module.MyClass.method
        if not hasattr(parent, name):
            raise InputError(f"{parent_path} has no {name!r}.{did_you_mean(name, dir(parent))}")
        return getattr(parent, name)


def _arguments(function: Any, given: dict[Any, Any]) -> dict[str, Any]:
    parameters = parameters_of(function, follow_wrapped=False)
    arguments = {}
    for name, value in given.items():
        if parameters is not None and name not in parameters and not takes_any_keyword(parameters):
            advice = did_you_mean(name, list(parameters)) or f" It takes: {', '.join(parameters) or 'none'}."
            raise InputError(f"there is no argument {shown(name)}.{advice}")
        annotation = parameters[name].annotation if parameters and name in parameters else None
        with naming(name):
            arguments[str(name)] = _argument(value, annotation)
    return arguments


def _argument(value: Any, annotation: Any = None) -> Any:
    """Return `value` with the references in it resolved. The parameter's annotation says what bare text means."""
    if kind_of(value) or (get_origin(annotation) or annotation) is Callable:
        return resolve(value)
    if isinstance(value, dict):
        return {key: _argument(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_argument(item) for item in value]
    if isinstance(value, str) and annotation in (bool, int, float, int | None, float | None):
        return as_type(value, annotation)
    if isinstance(value, int | float) and annotation is str:
        raise InputError(f"expected text, not {value}. Put it in quotes.")
    return value


def _reward(spec: Any) -> Any:
    if not isinstance(spec, str) or "." in spec or ":" in spec:
        return resolve_function(spec)
    if spec not in _SHORT_NAMES:
        raise InputError(
            f"{shown(spec)} is neither a dotted path nor one of {', '.join(_SHORT_NAMES)}."
            f"{did_you_mean(spec, list(_SHORT_NAMES))}"
        )
    function = getattr(trl.rewards, spec)
    return function(**_SHORT_NAMES[spec]) if _SHORT_NAMES[spec] else function


def _environments(spec: Any) -> Any:
    if isinstance(spec, dict) and not kind_of(spec):
        return {str(name): resolve_function(item) for name, item in spec.items()}
    return resolve_function(spec)


def _instance(spec: Any) -> Any:
    found = resolve(spec)
    with running(path_of(spec)):
        return found() if inspect.isclass(found) else found
