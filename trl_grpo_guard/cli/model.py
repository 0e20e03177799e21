"""Where the policy's weights come from: the Hub, a folder, or a recipe's `model_factory`."""

import os
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import set_seed

from ..monitor.storage import WRONG_SHAPE, read_json, write_json
from ..settings import did_you_mean
from .errors import InputError, naming, shown
from .ranks import only_where
from .recipe.calls import call, path_of, require_callable, resolve
from .recipe.load import Recipe

INITIAL_MODEL_DIR = "initial_model"
_BUILT_FILE = "model_factory.json"


def require_model_folder(key: str, name: str) -> None:
    """Refuse a name that cannot be on the Hub, when there is no such folder either."""
    path = Path(name).expanduser()
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        siblings = [item.name for item in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(f"{key}: there is no folder {name}.{did_you_mean(path.name, siblings)}")


def model_location(recipe: Recipe, args: Any) -> str:
    """The name or folder for the trainer to load. All ranks must call it."""
    spec = recipe.arguments.model_factory
    if not spec:
        return os.path.expanduser(recipe.model.model_name_or_path or "")
    state = args.distributed_state
    with naming("model_factory"):
        factory = resolve(spec, defer=True)
        require_callable(factory, spec)
        built = only_where(state.is_main_process, lambda: _build(factory, spec, args))
        (location,) = broadcast_object_list([built])
        # A node that does not share the first one's disk builds its own copy.
        lacks_it = state.is_local_main_process and not Path(location).is_dir()
        only_where(lacks_it, lambda: _build(factory, spec, args, Path(location)))
    return location


def _build(factory: Any, spec: Any, args: Any, folder: Path | None = None) -> str:
    folder = folder or Path(args.output_dir, INITIAL_MODEL_DIR)
    record = folder / _BUILT_FILE
    # The reference model and a LoRA's base are read from here again, so a resumed run must find the same weights.
    if args.resume_from_checkpoint and record.is_file():
        with naming(f"{record} cannot be read. Delete it to build the model again", *WRONG_SHAPE):
            return os.path.normpath(folder / read_json(record)["location"])
    record.unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    set_seed(args.seed)
    print(f"Building the model with {path_of(spec)} ...", flush=True)
    location = call(factory, path_of(spec), str(folder))
    if not isinstance(location, str | os.PathLike) or not Path(location).is_dir():
        raise InputError(f"{path_of(spec)} must return the folder that holds the model, not {shown(location)}.")
    write_json(record, {"location": os.path.relpath(location, folder)})
    return str(location)
