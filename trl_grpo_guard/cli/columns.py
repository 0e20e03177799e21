"""Which columns a recipe reads, and the prompt that it builds from them."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from datasets import Dataset, Features, IterableDataset, Json

from ..settings import did_you_mean
from .errors import InputError, shown
from .files.rows import respellings
from .parts import name_of
from .recipe.calls import signature_of
from .recipe.keys import RecipeArguments

# TRL passes these to each reward function, beside the columns.
_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_READ_IF_PRESENT = ("stages", "environment", "image", "images")
_STREAMED_ROWS_CHECKED = 8


@dataclass(frozen=True)
class Needs:
    """Attributes:
    required: Each column that must be there, with who reads it.
    optional: Columns that are read when they are there.
    """

    required: dict[str, str]
    optional: list[str]

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.optional]


def needs_of(arguments: RecipeArguments, parts: dict[str, Any], keys: Iterable[str], named: dict[str, Any]) -> Needs:
    """What the functions under `keys` read. `named` has settings, such as `task_column`, that name a column."""
    required = {column: setting for setting, column in named.items() if column}
    optional = [arguments.prompt_column, *_READ_IF_PRESENT]
    passed = {*_ALWAYS_PASSED, *(["environments"] if "environment_factory" in parts else [])}
    if "environment_factory" not in parts or arguments.prompt_column != "prompt":
        required[arguments.prompt_column] = "prompt_column"
    if isinstance(parts.get("environment_factory"), dict):
        required["environment"] = "environment_factory"
    else:
        required |= dict.fromkeys(_reset_columns(parts.get("environment_factory")), "reset in environment_factory")
    for key in keys:
        given = passed | ({"tokenizer", "model_masks"} if key == "step_reward_funcs" else set())
        for func in parts.get(key, []):
            for name, has_default in _keywords(func, key).items():
                if name == "prompt" and not has_default:
                    raise InputError(f"{key}: {name_of(func)} takes `prompt`, but TRL passes the list `prompts`.")
                # A rollout_func may return further fields, which reach the rewards as columns do.
                if name not in given and (has_default or "rollout_func" in parts):
                    optional.append(name)
                elif name not in given:
                    required.setdefault(name, f"{name_of(func)} in {key}")
    return Needs(required, optional)


def prepare(dataset: Any, needs: Needs, arguments: RecipeArguments, places: Sequence[str] = ()) -> Any:
    """Check the columns and the prompts of `dataset`, and return it with the column `prompt` that TRL reads."""
    if not isinstance(dataset, Dataset | IterableDataset):
        raise InputError(f"expected a Dataset, not a {type(dataset).__name__}.")
    first = next(iter(dataset), None)
    if first is None:
        raise InputError("the dataset has no rows.")
    if renamed := respellings(list(first), needs.names):
        dataset = dataset.rename_columns(renamed)
    present = [renamed.get(name, name) for name in first]
    _require_columns(present, needs)
    column = arguments.prompt_column
    if column not in present:
        return dataset
    _require_prompts(dataset, column, places, may_be_empty=column not in needs.required)
    as_chat = arguments.prompt_as_chat or bool(arguments.system_prompt)
    if column == "prompt" and not as_chat:
        return dataset
    # Left to itself, `datasets` would store such chats in parts, and read the text "12" back as a number.
    is_json = isinstance(dataset, Dataset) and isinstance(dataset.features[column], Json)
    # Removing the old column first lets the new one have another type.
    return dataset.map(
        _with_prompt,
        input_columns=column,
        fn_kwargs={"as_chat": as_chat, "system_prompt": arguments.system_prompt},
        remove_columns=["prompt"] if "prompt" in present else None,
        features=Features(dataset.features | {"prompt": Json()}) if is_json else None,
    )


def _require_columns(present: Sequence[str], needs: Needs) -> None:
    for column, reader in needs.required.items():
        if column not in present:
            advice = " Set prompt_column to the one that holds the prompt." if reader == "prompt_column" else ""
            raise InputError(
                f"there is no column {column!r}, which {reader} needs. The columns are {shown(present, 300)}."
                f"{did_you_mean(column, present)}{advice}"
            )


def _keywords(func: Any, key: str) -> dict[str, bool]:
    """Each argument that `func` names, and whether it has a default."""
    signature = None if isinstance(func, str) or hasattr(func, "forward") else signature_of(func)
    if signature is None:
        return {}
    parameters = signature.parameters.values()
    named = {p.name: p.default is not p.empty for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if not takes_any and not set(_ALWAYS_PASSED) <= set(named):
        raise InputError(
            f"{key}: {name_of(func)} must take **kwargs, as it is passed {', '.join(_ALWAYS_PASSED)} and each column. "
            "If it builds a reward function, write it as `call: PATH` with its arguments."
        )
    return named


def _reset_columns(factory: Any) -> list[str]:
    """TRL resets an environment with the row. Only a class shows what that takes before an instance exists."""
    reset = getattr(getattr(factory, "func", factory), "reset", None)
    signature = signature_of(reset) if inspect.isfunction(reset) else None
    parameters = list(signature.parameters.values())[1:] if signature else []
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in named if p.default is p.empty and p.name != "prompt"]


def _require_prompts(dataset: Any, column: str, places: Sequence[str], may_be_empty: bool) -> None:
    rows = dataset.select_columns(column)
    if isinstance(dataset, IterableDataset):
        prompts: Iterable[Any] = (row[column] for row in islice(rows, _STREAMED_ROWS_CHECKED))
    else:
        prompts = (prompt for batch in rows.with_format(None).iter(batch_size=1000) for prompt in batch[column])
    for index, prompt in enumerate(prompts):
        is_empty = not (prompt.strip() if isinstance(prompt, str) else prompt)
        is_chat = isinstance(prompt, list) and all(isinstance(item, dict) and item.get("role") for item in prompt)
        if not (isinstance(prompt, str) or is_chat) or (is_empty and not may_be_empty):
            place = places[index] if places else f"row {index + 1}"
            raise InputError(
                f"{place} has no prompt: {column!r} is {shown(prompt)}. A prompt is text, or a list of messages "
                "with role and content."
            )


def _with_prompt(prompt: Any, as_chat: bool, system_prompt: str | None) -> dict[str, Any]:
    if as_chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if system_prompt and not any(message["role"] == "system" for message in prompt):
        is_text = all(isinstance(message.get("content"), str | None) for message in prompt)
        content = system_prompt if is_text else [{"type": "text", "text": system_prompt}]
        prompt = [{"role": "system", "content": content}, *prompt]
    return {"prompt": prompt}
