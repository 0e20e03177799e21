"""The training, evaluation and shadow datasets of a recipe, checked for the columns that its code reads."""

import glob
import inspect
import io
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import trl
from datasets import Dataset, Features, IterableDataset, Json
from transformers import set_seed
from trl import DatasetMixtureConfig

from ..monitor.storage import write_atomically
from ..rewards import REWARD_ARGUMENTS, parameters_of
from ..settings import did_you_mean
from .files import CSV_SUFFIXES, JSON_SUFFIXES, read_columns, require_file
from .messages import InputError, Mistakes, naming, running, shown
from .recipe import Recipe, RecipeArguments
from .references import kind_of, path_of, resolve, takes_any_keyword

logger = logging.getLogger(__name__)

_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, ".parquet")
_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".txt")
_STREAMED_ROWS_CHECKED = 8


def build_datasets(recipe: Recipe, code: dict[str, Any], args: Any, mistakes: Mistakes) -> dict[str, Any]:
    """Return the trainer's keyword arguments that are datasets. `code` has the others, and `args` is its config."""
    arguments = recipe.arguments

    def columns_for(*keys: str) -> dict[str, str]:
        return _required_columns(arguments, code, keys, mistakes)

    for_training = columns_for("reward_funcs", "step_reward_funcs", "behavior_funcs")
    for key in ("task_column", "solution_column", "hint_column"):
        if getattr(args, key):
            for_training[getattr(args, key)] = key
    stages: Any = arguments.stage_func
    if callable(code.get("stage_func")) and kind_of(stages) and path_of(stages) == "trl_grpo_guard.hint_stages":
        for_training[stages["column"]] = "hint_stages in stage_func"
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    if arguments.eval_dataset and not evaluates:
        mistakes.add("eval_dataset is set, but nothing evaluates on it. Set eval_strategy to steps or epoch.")

    # Each rank builds the data for itself, and all must draw the same rows and splits.
    set_seed(args.seed if args.data_seed is None else args.data_seed)
    splits: Mapping[str, Any] = {}
    built = {}
    with mistakes.noting("dataset_config"):
        source, splits = _load_splits(recipe)
    if splits:
        with mistakes.noting("dataset_train_split", "prompt_column"), naming(source):
            built["train_dataset"] = _prepare(_split(splits, arguments.dataset_train_split), for_training, arguments)
    graders = "shadow_reward_funcs" if "shadow_reward_funcs" in code else "reward_funcs"
    held_out = {"eval_dataset": "reward_funcs"} if evaluates else {}
    if arguments.shadow_dataset:
        held_out["shadow_dataset"] = graders
    for key, functions in held_out.items():
        spec = getattr(arguments, key)
        is_a_split = not spec or (isinstance(spec, str) and spec.isidentifier())
        if is_a_split and not splits and mistakes.messages:  # The main dataset could not be loaded.
            continue
        with mistakes.noting("dataset_test_split", "prompt_column"), naming(key):
            if spec:
                dataset = _load_held_out(spec, splits, arguments.dataset_test_split)
            else:
                dataset = _split(splits, arguments.dataset_test_split)
            if "train_dataset" in built or not (is_a_split and splits):  # A split lacks what the training set lacks.
                built[key] = _prepare(dataset, columns_for(functions), arguments)
    return built


def load_file(name: str, as_trl: bool = False) -> Dataset:
    path = Path(name).expanduser()
    # Arrow has no one class for what it cannot read or store.
    with naming(path, Exception):
        require_file(path)
        if path.suffix.lower() not in _SUFFIXES:
            raise InputError(f"a prompt file ends in one of {', '.join(_SUFFIXES)}. Export it as one of those.")
        if path.suffix.lower() == ".parquet":
            with naming("it cannot be read as Parquet", Exception):
                return Dataset.from_parquet(glob.escape(str(path.resolve())))
        columns = read_columns(path, as_trl)
        # Stored in parts, as `datasets` would store them, such values get filler keys, and the text "12" turns into 12.
        uneven = [column for column, values in columns.items() if not _fits_arrow(column, values)]
        for column in uneven:
            columns[column] = [None if value is None else json.dumps(value) for value in columns[column]]
        dataset = Dataset.from_dict(columns)
        for column in uneven:
            dataset = dataset.cast_column(column, Json())
        return dataset


def _fits_arrow(column: str, values: list[Any]) -> bool:
    """Whether Arrow gives the values back as they are. A column that mixes, say, text and numbers is refused."""
    first_of_type: dict[type, str] = {}
    for number, value in enumerate(values, 1):
        if value is not None:
            first_of_type.setdefault(float if type(value) is int else type(value), f"row {number} has {shown(value)}")
    if len(first_of_type) > 1:
        raise InputError(f"{column!r} mixes types: {', and '.join(first_of_type.values())}. Write it in one way.")
    if first_of_type.keys().isdisjoint({list, dict}):
        return True
    try:
        stored = pyarrow.array(values).to_pylist()
    except pyarrow.ArrowException:
        return False
    return json.dumps(stored, sort_keys=True) == json.dumps(values, sort_keys=True)


def _names_a_file(name: str) -> bool:
    """Whether `name` is meant as a file, which need not exist. Anything else is a folder or on the Hub."""
    path = Path(name).expanduser()
    return path.is_file() or (path.suffix.lower() in (*_SUFFIXES, *_UNREAD_SUFFIXES) and not path.is_dir())


def _load_splits(recipe: Recipe) -> tuple[str, Mapping[str, Any]]:
    """Return a name for the recipe's main dataset, and its splits. An environment needs none."""
    arguments = recipe.arguments
    name = arguments.dataset_name
    if recipe.mixture.datasets:
        if name:
            logger.warning("dataset_name is ignored, as the recipe has `datasets`.")
        with naming("datasets"):
            return "datasets", _load_mixture(recipe.mixture)
    if arguments.dataset_factory:
        source = "dataset_factory"
        with naming(source):
            found = _made_by(arguments.dataset_factory)
    elif name:
        source = f"dataset_name: {name}"
        with naming("dataset_name"):
            found = _load_named(name, arguments.dataset_config, arguments.dataset_streaming)
    else:
        return "environment_factory", {}
    return source, found if isinstance(found, Mapping) else {arguments.dataset_train_split: found}


def _load_held_out(spec: Any, splits: Mapping[str, Any], test_split: str) -> Any:
    """Load the split, file, Hub dataset, function or `{path, name, split}` that `spec` names."""
    if isinstance(spec, dict) and not kind_of(spec):
        if spec.keys() == {"path"} and _names_a_file(str(spec["path"])):
            return load_file(spec["path"])
        entry: Any = {"split": test_split, **spec}
        with naming(shown(spec), TypeError):
            mixture = DatasetMixtureConfig(datasets=[entry])
        return _load_mixture(mixture)["train"]
    if not isinstance(spec, str):
        found = _made_by(spec)
    elif spec in splits:
        found = splits[spec]
    elif _names_a_file(spec) or "/" in spec or Path(spec).is_dir():
        found = _load_named(spec)
    elif "." in spec:
        found = _made_by(spec)
    else:
        found = _split(splits, spec)
    return _split(found, test_split) if isinstance(found, Mapping) else found


def _load_named(name: str, config: str | None = None, streaming: bool = False) -> Any:
    """Load a file, a folder or a Hub dataset. Returns one dataset, or several by split."""
    if _names_a_file(name):
        return load_file(name).to_iterable_dataset() if streaming else load_file(name)
    path = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not path.exists():
        raise InputError(f"there is no file or folder {name}.")
    # The Hub's client and each builder raise errors of their own.
    with naming(f"cannot load {name}", Exception):
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            return datasets.load_from_disk(path)
        return datasets.load_dataset(str(path) if path.exists() else name, name=config, streaming=streaming)


def _load_mixture(mixture: DatasetMixtureConfig) -> Mapping[str, Any]:
    for entry in mixture.datasets:
        if _names_a_file(str(entry.path)):
            raise InputError(f"{entry.path} is a file. Give it as data_files, with json, csv or parquet as the path.")
    entries = [_through_our_reader(entry) for entry in mixture.datasets]
    with naming("cannot load them", Exception):
        return trl.get_dataset(replace(mixture, datasets=entries))


def _through_our_reader(entry: Any) -> Any:
    """Put Parquet copies in the place of local text files, as `datasets` would read 007 as 7 and a date as a time."""
    split = entry.split.partition("[")[0]
    files = entry.data_files.get(split) if isinstance(entry.data_files, dict) else entry.data_files
    names = [files] if isinstance(files, str) else files or []
    suffixes = {"csv": CSV_SUFFIXES, "json": JSON_SUFFIXES}.get(entry.path, ())
    are_local = all(Path(name).suffix.lower() in suffixes and Path(name).is_file() for name in names)
    if not names or not are_local or entry.data_dir:
        return entry
    copies = []
    for name in names:
        content = io.BytesIO()
        load_file(name, as_trl=True).to_parquet(content)
        copy = Path(
            datasets.config.HF_DATASETS_CACHE, "trl_grpo_guard", f"{sha256(content.getvalue()).hexdigest()}.parquet"
        )
        write_atomically(copy, content.getvalue())
        copies.append(glob.escape(str(copy)))
    return replace(entry, path="parquet", name=None, data_files={split: copies})


def _made_by(spec: Any) -> Any:
    found = resolve(spec, defer=True)
    with running(path_of(spec)):
        return found() if callable(found) else found


def _split(splits: Mapping[str, Any], name: str) -> Any:
    if name not in splits:
        known = [str(split) for split in splits]
        raise InputError(f"there is no split {shown(name)} among {known}.{did_you_mean(name, known)}")
    return splits[name]


def _required_columns(
    arguments: RecipeArguments, code: dict[str, Any], keys: Iterable[str], mistakes: Mistakes
) -> dict[str, str]:
    """Return each column that must exist, with what reads it: the environment, or a function under `keys`."""
    required = {}
    passed = set(REWARD_ARGUMENTS)
    environment = code.get("environment_factory")
    if environment is None or arguments.prompt_column != "prompt":
        required[arguments.prompt_column] = "prompt_column"
    if isinstance(environment, dict):
        required["environment"] = "environment_factory"
    if environment is not None:
        passed.add("environments")
        # TRL resets an environment with the row. Only a class shows what that takes before an instance exists.
        reset = getattr(getattr(environment, "func", environment), "reset", None)
        for name in _required_parameters(reset)[1:] if inspect.isfunction(reset) else []:
            if name != "prompt":
                required[name] = "reset in environment_factory"
    for key in keys:
        given = passed | {"tokenizer", "model_masks"} if key == "step_reward_funcs" else passed
        for function in code.get(key, []):
            parameters = parameters_of(function, follow_wrapped=False)
            if parameters is None or hasattr(function, "forward"):  # A reward model takes no columns.
                continue
            label = f"{getattr(function, '__name__', type(function).__name__)} in {key}"
            if not takes_any_keyword(parameters) and not parameters.keys() >= set(REWARD_ARGUMENTS):
                mistakes.add(
                    f"{label} must take **kwargs, as it is passed {', '.join(REWARD_ARGUMENTS)} and each column. "
                    "If it builds a reward function, write it as `call: PATH` with its arguments."
                )
                continue
            for name in _required_parameters(function):
                if name == "prompt":
                    mistakes.add(f"{label} takes `prompt`, but TRL passes the list `prompts`.")
                # A rollout_func may return further fields, which reach the rewards as columns do.
                elif name not in given and "rollout_func" not in code:
                    required.setdefault(name, label)
    return required


def _required_parameters(function: Any) -> list[str]:
    return [
        name
        for name, parameter in (parameters_of(function, follow_wrapped=False) or {}).items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _prepare(dataset: Any, required: dict[str, str], arguments: RecipeArguments) -> Any:
    """Check the columns and the prompts of `dataset`, and return it with the column `prompt` that TRL reads."""
    if not isinstance(dataset, Dataset | IterableDataset):
        raise InputError(f"expected a Dataset, not a {type(dataset).__name__}.")
    present = list(next(iter(dataset), ()))
    if not present:
        raise InputError("the dataset has no rows.")
    missing = []
    for column, reader in required.items():
        if column in present:
            continue
        # The names of a CSV file are in lower case, however the recipe spells them.
        matches = [name for name in present if name.lower() == column.lower() and name not in required]
        if len(matches) != 1:
            missing.append(f"no column {column!r}, which {reader} needs.{did_you_mean(column, present)}")
            continue
        dataset = dataset.rename_column(matches[0], column)
        present[present.index(matches[0])] = column
    if missing:
        advice = (
            " Set prompt_column to the one that holds the prompt."
            if arguments.prompt_column in required.keys() - present
            else ""
        )
        raise InputError(f"there is {' There is '.join(missing)} The columns are {shown(present, 300)}.{advice}")
    column = arguments.prompt_column
    if column not in present:
        return dataset
    _require_prompts(dataset, column, may_be_empty=column not in required)
    as_chat = arguments.prompt_as_chat or bool(arguments.system_prompt)
    if column == "prompt" and not as_chat:
        return dataset
    is_json = isinstance(dataset, Dataset) and isinstance(dataset.features[column], Json)
    return dataset.map(
        _with_prompt,
        input_columns=column,
        fn_kwargs={"as_chat": as_chat, "system_prompt": arguments.system_prompt},
        remove_columns=["prompt"] if "prompt" in present else None,  # so that the new one may have another type
        features=Features(dataset.features | {"prompt": Json()}) if is_json else None,
    )


def _require_prompts(dataset: Any, column: str, may_be_empty: bool) -> None:
    rows = dataset.select_columns(column)
    if isinstance(dataset, IterableDataset):
        prompts: Iterable[Any] = (row[column] for row in islice(rows, _STREAMED_ROWS_CHECKED))
    else:
        prompts = (prompt for batch in rows.with_format(None).iter(batch_size=1000) for prompt in batch[column])
    for number, prompt in enumerate(prompts, 1):
        is_empty = not (prompt.strip() if isinstance(prompt, str) else prompt)
        is_chat = isinstance(prompt, list) and all(isinstance(item, dict) and item.get("role") for item in prompt)
        if not (isinstance(prompt, str) or is_chat) or (is_empty and not may_be_empty):
            raise InputError(
                f"row {number} has no prompt: {column!r} is {shown(prompt)}. A prompt is text, or a list of messages "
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
