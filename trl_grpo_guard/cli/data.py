"""The training, evaluation and shadow datasets of a recipe."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
from transformers import set_seed
from trl import DatasetMixtureConfig, get_dataset
from trl.scripts.utils import DatasetConfig

from ..settings import did_you_mean
from .columns import Needs, needs_of, prepare
from .errors import InputError, naming, shown
from .local_data import load_file, names_a_file, through_our_reader
from .recipe.calls import call, is_call, path_of, resolve
from .recipe.load import Recipe
from .recipe.values import build_dataclass

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Loaded:
    """Attributes:
    label: How a message names the source.
    places: The line of each row, for a local file.
    """

    label: str
    splits: Mapping[str, Any]
    places: Sequence[str] = ()


def build_datasets(recipe: Recipe, parts: dict[str, Any], args: Any) -> dict[str, Any]:
    """Keyword arguments for the trainer. `args` is its config."""
    arguments = recipe.arguments
    named = {"task_column": args.task_column, "hint_column": args.hint_column}
    stages: Any = arguments.stage_func
    if is_call(stages) and stages.get("call") == "trl_grpo_guard.hint_stages":
        named["hint_stages in stage_func"] = str(stages["column"])
    graders = "shadow_reward_funcs" if "shadow_reward_funcs" in parts else "reward_funcs"
    needs = {
        "train_dataset": needs_of(arguments, parts, ("reward_funcs", "step_reward_funcs", "behavior_funcs"), named),
        "eval_dataset": needs_of(arguments, parts, ("reward_funcs",), {}),
        "shadow_dataset": needs_of(arguments, parts, (graders,), {}),
    }
    # Each rank builds the data for itself, and all must draw the same rows and splits.
    set_seed(args.seed if args.data_seed is None else args.data_seed)
    main = _main_source(recipe, needs["train_dataset"])
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    if arguments.eval_dataset and not evaluates:
        raise InputError("eval_dataset is set, but nothing evaluates on it. Set eval_strategy to steps or epoch.")
    built = {}
    if main.splits:
        split = _split(main, arguments.dataset_train_split, "dataset_train_split")
        with naming(main.label):
            built["train_dataset"] = prepare(split, needs["train_dataset"], arguments, main.places)
    if evaluates and not arguments.eval_dataset:
        split = _split(main, arguments.dataset_test_split, "dataset_test_split", "Set eval_dataset to evaluate.")
        with naming(f"{main.label}, split {arguments.dataset_test_split}"):
            built["eval_dataset"] = prepare(split, needs["eval_dataset"], arguments)
    for key in ("eval_dataset", "shadow_dataset"):
        if spec := getattr(arguments, key):
            with naming(key):
                dataset, places = _held_out(spec, main, needs[key], arguments.dataset_test_split)
                built[key] = prepare(dataset, needs[key], arguments, places)
    return built


def require_a_full_batch(dataset: Any, args: Any) -> None:
    """TRL drops a batch that is not full, so a shorter dataset would train on nothing."""
    prompts = args.generation_batch_size // args.num_generations
    if isinstance(dataset, datasets.Dataset) and len(dataset) < prompts:
        raise InputError(
            f"one batch takes {prompts} prompts, and the training set has {len(dataset)}. Add rows, lower "
            "per_device_train_batch_size or gradient_accumulation_steps, or raise num_generations."
        )


def _main_source(recipe: Recipe, needs: Needs) -> _Loaded:
    arguments, name = recipe.arguments, recipe.arguments.dataset_name
    if arguments.dataset_factory:
        with naming("dataset_factory"):
            made = _made_by(arguments.dataset_factory)
        return _Loaded("dataset_factory", made if isinstance(made, Mapping) else {arguments.dataset_train_split: made})
    if recipe.mixture.datasets:
        if name:
            logger.warning("dataset_name is ignored, as the recipe has `datasets`.")
        with naming("datasets"):
            return _Loaded("datasets", _mixed(recipe.mixture, needs))
    if not name:
        return _Loaded("the environment", {})
    with naming("dataset_name"):
        if not names_a_file(name):
            splits = _hub_or_folder(name, arguments.dataset_config, arguments.dataset_streaming)
            return _Loaded(f"dataset_name: {name}", splits)
        dataset, places = load_file(name, needs.names)
    dataset = dataset.to_iterable_dataset() if arguments.dataset_streaming else dataset
    return _Loaded(f"dataset_name: {name}", {arguments.dataset_train_split: dataset}, places)


def _held_out(spec: Any, main: _Loaded, needs: Needs, test_split: str) -> tuple[Any, Sequence[str]]:
    if isinstance(spec, dict) and not is_call(spec):
        entry = build_dataclass(DatasetConfig, {"split": test_split, **spec})
        return _mixed(DatasetMixtureConfig(datasets=[entry]), needs)["train"], ()
    if isinstance(spec, str) and spec in main.splits:
        return main.splits[spec], ()
    if isinstance(spec, str) and names_a_file(spec):
        return load_file(spec, needs.names)
    if isinstance(spec, str) and ("/" in spec or Path(spec).is_dir()):
        found = _hub_or_folder(str(spec), None, streaming=False)
    elif isinstance(spec, str) and "." not in spec:
        found = main.splits
        test_split = spec
    else:
        found = _made_by(spec)
    label = main.label if found is main.splits else path_of(spec)
    return _split(_Loaded(label, found), test_split) if isinstance(found, Mapping) else found, ()


def _split(source: _Loaded, name: str, key: str = "", advice: str = "") -> Any:
    if name not in source.splits:
        known = [str(split) for split in source.splits]
        raise InputError(
            f"{key and key + ': '}there is no split {shown(name)} in {source.label}, which has "
            f"{', '.join(known) or 'none'}.{did_you_mean(name, known) or (advice and ' ' + advice)}"
        )
    return source.splits[name]


def _made_by(spec: Any) -> Any:
    found = resolve(spec, defer=True)
    return call(found, path_of(spec)) if callable(found) else found


def _mixed(mixture: DatasetMixtureConfig, needs: Needs) -> Mapping[str, Any]:
    entries = [through_our_reader(entry, needs.names) for entry in mixture.datasets]
    # The Hub's client and each builder raise errors of their own.
    with naming("cannot load them", Exception):
        return get_dataset(dataclasses.replace(mixture, datasets=entries))


def _hub_or_folder(name: str, config: str | None, streaming: bool) -> Mapping[str, Any]:
    path = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not path.exists():
        raise InputError(f"there is no file or folder {name}.")
    with naming(f"cannot load {name}", Exception):
        if not any((path / marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            return datasets.load_dataset(str(path) if path.exists() else name, name=config, streaming=streaming)
        saved = datasets.load_from_disk(path)
        return saved if isinstance(saved, Mapping) else {"train": saved}
