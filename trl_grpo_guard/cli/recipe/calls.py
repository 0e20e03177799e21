"""Code that a recipe names: a dotted path, or `{call: PATH, ...}`, `{partial: PATH, ...}` and `{import: PATH}`."""

import collections.abc
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_origin

from ...settings import did_you_mean
from ..errors import InputError, naming, running, shown
from ..files.scalars import inferred

FORMS = ("call", "partial", "import")


def search_beside(recipe_path: Path | None) -> None:
    """Find modules in the working directory, as `trl grpo` does, and last of all beside the recipe."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    if recipe_path and str(recipe_path.resolve().parent) not in sys.path:
        sys.path.append(str(recipe_path.resolve().parent))
    importlib.invalidate_caches()


def is_call(spec: Any) -> bool:
    return isinstance(spec, dict) and any(form in spec for form in FORMS)


def resolve(spec: Any, defer: bool = False) -> Any:
    """The object that `spec` names. With `defer`, `call` binds its arguments and leaves the calling to us."""
    if isinstance(spec, str):
        return import_path(spec)
    if not is_call(spec):
        near = "".join(did_you_mean(key, FORMS) for key in spec) if isinstance(spec, dict) else ""
        raise InputError(f"expected a dotted path, or a mapping with `call: PATH`, not {shown(spec)}.{near}")
    form = next(form for form in FORMS if form in spec)
    path, given = spec[form], {str(name): value for name, value in spec.items() if name != form}
    if not isinstance(path, str) or (form == "import" and given):
        raise InputError(f"`{form}` takes one dotted path, not {shown(spec)}.")
    target = import_path(path)
    if form == "import":
        return target
    require_callable(target, path)
    with naming(path):
        arguments = _arguments(target, given)
    if form == "partial" or defer:
        return functools.partial(target, **arguments)
    return call(functools.partial(target, **arguments), path)


def call(function: Callable[..., Any], name: str, *args: Any) -> Any:
    if signature := signature_of(function):
        with naming(f"cannot call {name}", TypeError):
            signature.bind(*args)
    with running(name):
        return function(*args)


def require_callable(target: Any, spec: Any) -> None:
    if not callable(target):
        advice = " To bind arguments without calling, write `partial:` for `call:`." if is_call(spec) else ""
        raise InputError(f"{path_of(spec)} gives a {type(target).__name__}, not a function.{advice}")


def path_of(spec: Any) -> str:
    return str(next(spec[form] for form in FORMS if form in spec) if is_call(spec) else spec)


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None


def import_path(path: str) -> Any:
    parts = path.replace(":", ".").split(".")
    if len(parts) < 2 or not all(part.replace("-", "_").isidentifier() for part in parts):
        raise InputError(f"{shown(path)} is not a dotted path such as my_module.my_function.")
    found = _module(parts[0])
    if found is None:
        modules = [module.name for module in pkgutil.iter_modules()] + list(sys.modules)
        raise InputError(f"cannot import {path}: there is no module {parts[0]!r}.{did_you_mean(parts[0], modules)}")
    for count, part in enumerate(parts[1:], 1):
        found = _member(found, ".".join(parts[:count]), part, is_last=count == len(parts) - 1)
    return found


def _member(parent: Any, parent_path: str, name: str, is_last: bool) -> Any:
    is_package = inspect.ismodule(parent) and hasattr(parent, "__path__")
    # A package may export a function under the name of one of its modules, and only the last part means the function.
    if is_package and not is_last and (module := _module(f"{parent_path}.{name}")):
        return module
    with running(f"importing {parent_path}.{name}"):
        if hasattr(parent, name):
            return getattr(parent, name)
    if is_package and (module := _module(f"{parent_path}.{name}")):
        return module
    names = dir(parent) + [module.name for module in pkgutil.iter_modules(parent.__path__ if is_package else [])]
    raise InputError(f"{parent_path} has no {name!r}.{did_you_mean(name, names)}")


def _module(name: str) -> Any:
    with running(f"importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
    return None


def _arguments(target: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    signature = signature_of(target)
    parameters = dict(signature.parameters) if signature else {}
    takes_any = signature is None or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    arguments = {}
    for name, value in given.items():
        if name not in parameters and not takes_any:
            advice = did_you_mean(name, [*parameters]) or f" It takes: {', '.join(parameters) or 'none'}."
            raise InputError(f"there is no argument {shown(name)}.{advice}")
        with naming(name):
            arguments[name] = _argument(value, parameters[name].annotation if name in parameters else None)
    return arguments


def _argument(value: Any, annotation: Any = None) -> Any:
    wants_function = collections.abc.Callable in (annotation, get_origin(annotation))
    if is_call(value) or wants_function:
        return resolve(value)
    if isinstance(value, dict):
        return {str(key): _argument(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_argument(item) for item in value]
    return str(value) if annotation is str else inferred(value)
