"""A recipe with each key known, of its type and within its range."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trl import DatasetMixtureConfig, ModelConfig

from ...config import GuardedGRPOConfig
from ...monitor.decisions import validate_stop_on
from ...settings import GuardSettings, did_you_mean
from ..errors import InputError, naming, shown
from ..launch import launcher_keys
from .former_keys import EARLIER_NAMES, WHAT_BECAME_OF
from .keys import OWNERS, RecipeArguments, recipe_keys
from .source import Source
from .values import convert, from_words

# One of each may be set. A flag for one replaces whichever the file has.
_MODEL_SOURCES = ("model_name_or_path", "model_factory")
_DATASET_SOURCES = ("dataset_name", "datasets", "dataset_factory")

_ABOVE_ZERO = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
    "num_generations",
    "num_generations_eval",
    "num_iterations",
    "max_completion_length",
    "temperature",
    "repetition_penalty",
    "lora_r",
)
_NOT_NEGATIVE = ("learning_rate", "beta", "epsilon", "epsilon_high", "top_k", "num_train_epochs")
_SHARES = ("top_p", "min_p", "lora_dropout", "top_entropy_quantile")
_A_SLIP = 0.8  # similarity. Below it, the nearest key is mostly one with another meaning.


@dataclass(frozen=True)
class Recipe:
    """Attributes:
    config: Arguments of `GuardedGRPOConfig`. It is built later, as building it joins the process group.
    launcher: The words for each argument of torchrun or `accelerate launch`.
    """

    path: Path | None
    arguments: RecipeArguments
    config: dict[str, Any]
    model: ModelConfig
    mixture: DatasetMixtureConfig
    launcher: dict[str, list[str]]


def load_recipe(source: Source) -> Recipe:
    source = replace(source, entries=_as_installed(source.entries), flags=_as_installed(source.flags))
    mistakes: list[str] = []
    from_flags, launcher_flags = _read_flags(source, mistakes)
    # What a flag replaces is never read, so it may be a placeholder.
    replaced = {*source.flags, *from_flags}
    for sources in (_MODEL_SOURCES, _DATASET_SOURCES):
        replaced |= set(sources) if any(from_flags.get(name) for name in sources) else set()
    from_file, launcher = _read_entries(source, replaced, mistakes)
    if mistakes:
        raise InputError(mistakes[0] if len(mistakes) == 1 else "\n  ".join([f"{len(mistakes)} mistakes:", *mistakes]))
    values = from_file | from_flags
    if "report_to" in values and values["report_to"] is None:
        values["report_to"] = "none"
    _require_sources(values)
    owned = {owner: {k: v for k, v in values.items() if recipe_keys()[k].owner is owner} for owner in OWNERS}
    config = owned[GuardedGRPOConfig]
    try:
        GuardSettings(**{k: v for k, v in config.items() if k in GuardSettings.__dataclass_fields__}).validate()
        validate_stop_on(config.get("stop_on"), has_own_checks=bool(values.get("checks")))
        model = ModelConfig(**owned[ModelConfig])
    except ValueError as error:
        raise InputError(str(error)) from error
    arguments, mixture = RecipeArguments(**owned[RecipeArguments]), DatasetMixtureConfig(**owned[DatasetMixtureConfig])
    return Recipe(source.path, arguments, config, model, mixture, launcher | launcher_flags)


def _as_installed(entries: dict[str, Any]) -> dict[str, Any]:
    unknown = {name: earlier for name, earlier in EARLIER_NAMES.items() if name not in recipe_keys()}
    return {unknown.get(name, name): value for name, value in entries.items()}


def _read_entries(
    source: Source, replaced: set[str], mistakes: list[str]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    values, launcher = {}, {}
    for name, value in source.entries.items():
        if name in replaced:
            continue
        with _noting(mistakes), naming(source.path):
            if name not in recipe_keys() and name not in launcher_keys():
                raise InputError(f"unknown key {shown(name)}.{_suggestion(name)}")
            with naming(name):
                if name in recipe_keys():
                    values[name] = _checked(name, value)
                else:
                    launcher[name] = [convert(value, str)]
    return values, launcher


def _read_flags(source: Source, mistakes: list[str]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    values, launcher = {}, {}
    keys = recipe_keys()
    for name, words in source.flags.items():
        negated = name.removeprefix("no_")
        if name in keys:
            with _noting(mistakes), naming(f"--{name}"):
                values[name] = _checked(name, from_words(words, keys[name].hint))
        elif negated in keys and keys[negated].hint in (bool, bool | None) and not words:
            values[negated] = False
        elif name in launcher_keys():
            launcher[name] = [str(word) for word in words]
        else:
            mistakes.append(f"unknown flag {shown(f'--{name}')}.{_suggestion(name)}")
    return values, launcher


@contextmanager
def _noting(mistakes: list[str]) -> Iterator[None]:
    """Starting the command takes seconds, so one run reports them all."""
    try:
        yield
    except InputError as error:
        mistakes.append(str(error))


def _suggestion(name: str) -> str:
    own = [*recipe_keys(), "env", "format_version", "nproc_per_node", "accelerate_config", "num_processes"]
    guesses = (did_you_mean(name.lower(), known, _A_SLIP) for known in (own, sorted(launcher_keys())))
    return WHAT_BECAME_OF.get(name) or next(filter(None, guesses), " `grpo-guard train --keys` lists them all.")


def _checked(name: str, given: Any) -> Any:
    key = recipe_keys()[name]
    value = convert("ledger" if given == "predicted" and "ledger" in key.choices else given, key.hint, key.choices)
    if value is not None:
        if name in _ABOVE_ZERO and value <= 0:
            raise InputError(f"expected a number above 0, not {given}.")
        if name in _NOT_NEGATIVE and value < 0:
            raise InputError(f"expected 0 or more, not {given}.")
        if name in ("seed", "data_seed") and not 0 <= value < 2**32:
            raise InputError(f"expected a number from 0 to {2**32 - 1}, not {given}.")
        if name in _SHARES and not 0 <= value <= 1:
            raise InputError(f"expected a number from 0 to 1, not {given}.")
    return value


def _require_sources(values: dict[str, Any]) -> None:
    def given(*names: str) -> list[str]:
        return [name for name in names if values.get(name)]

    if not given(*_MODEL_SOURCES):
        raise InputError("model_name_or_path is missing. Set it, or model_factory.")
    # With both of its own keys, `trl grpo` takes `datasets`.
    for both in (given(*_MODEL_SOURCES), given("dataset_factory") + given("datasets", "dataset_name")[:1]):
        if len(both) > 1:
            raise InputError(f"{both[0]} and {both[1]} are both set. Remove one.")
    if not given(*_DATASET_SOURCES, "environment_factory"):
        raise InputError("dataset_name is missing. Set it to a Hub dataset or a file, or set dataset_factory.")
    if not given("reward_funcs", "reward_model_name_or_path", "environment_factory"):
        raise InputError("reward_funcs is missing. Set it, or reward_model_name_or_path.")
