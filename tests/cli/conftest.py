import os
import sys
from pathlib import Path

import pytest
import yaml

from trl_grpo_guard.cli.files import read_recipe
from trl_grpo_guard.cli.messages import Mistakes
from trl_grpo_guard.cli.recipe import load_recipe
from trl_grpo_guard.cli.train import trainer_arguments

ROOT = Path(__file__).parents[2]
BASE = {
    "output_dir": "out",
    "model_factory": "user_code.untrained_model",
    "dataset_factory": "user_code.sums",
    "reward_funcs": ["user_code.digit_share"],
    "max_steps": 2,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 4,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "disable_tqdm": True,
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and leaves the environment and the import path as they were."""
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent)])
    os.environ.update(PYTHONPATH=str(Path(__file__).parent), WANDB_DATA_DIR=str(tmp_path), WANDB_DIR=str(tmp_path))
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def write_recipe(tmp_path, monkeypatch):
    """Writes a recipe that trains: `text`, then each key of BASE that it neither sets nor names in `without`."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def write(text="", without=()):
        left_out = {*(line.partition(":")[0] for line in text.splitlines()), *without}
        path = tmp_path / "recipe.yaml"
        path.write_text(f"{text}\n{yaml.safe_dump({k: v for k, v in BASE.items() if k not in left_out})}")
        return path

    return write


@pytest.fixture
def load():
    def load(path, flags=()):
        mistakes = Mistakes()
        recipe = load_recipe(path, read_recipe(path)[0], flags, mistakes)
        mistakes.raise_if_any()
        return recipe

    return load


@pytest.fixture
def arguments_of(write_recipe, load):
    """What the trainer would be given."""
    return lambda text="", *flags, without=(): trainer_arguments(load(write_recipe(text, without), flags))


@pytest.fixture
def recipes():
    return ROOT / "recipes"
