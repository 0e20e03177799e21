"""The manual lists every setting, finding and metric, and its links and examples work."""

import argparse
import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import trl_grpo_guard
from tests.support.everything import everything
from tests.support.tiny import train
from trl_grpo_guard import GuardedGRPOConfig, rewards
from trl_grpo_guard.cli.main import _parser
from trl_grpo_guard.cli.recipe import RecipeArguments
from trl_grpo_guard.monitor.catalogue import CODES
from trl_grpo_guard.report import wandb_tracker
from trl_grpo_guard.settings import GuardSettings

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text()


def unformatted(cell):
    return cell.replace("`", "").replace('"', "'")


def test_the_settings_page_has_each_default_and_help_text():
    own = {item.name for item in fields(GuardSettings)} | {"importance_sampling_level", "beta"}
    expected = {
        item.name: ("none" if item.default is None else repr(item.default), item.metadata["help"])
        for item in fields(GuardedGRPOConfig)
        if item.name in own
    }
    rows = re.findall(r"^\| `(\w+)` \| (.+?) \| (.+) \|$", page("settings.md"), re.MULTILINE)
    assert {name: (unformatted(default), unformatted(meaning)) for name, default, meaning in rows} == expected


def test_the_reference_has_every_public_name_and_its_arguments():
    reference = page("api.md")
    assert sorted(re.findall(r"^### `(\w+)`", reference, re.MULTILINE)) == sorted(trl_grpo_guard.__all__)
    assert [name for name in rewards.__all__ if f"| `{name}" not in reference] == []
    for name, listed in re.findall(r"`(\w+)\((\w.*?)\)`", reference):
        owners = (trl_grpo_guard, rewards, trl_grpo_guard.GuardedGRPOTrainer)
        if function := next((getattr(owner, name) for owner in owners if callable(getattr(owner, name, None))), None):
            parameters = [each for each in inspect.signature(function).parameters if each != "self"]
            assert re.findall(r"(?:^|, )([a-z_]+)", listed) == parameters


def test_the_recipes_page_has_each_flag_and_each_key_of_our_own():
    commands = next(action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    rows = dict(re.findall(r"^\| `(\w+)` \| (`--.+?) \|", page("recipes.md"), re.MULTILINE))
    assert {name: set(re.findall(r"--[\w-]+", flags)) for name, flags in rows.items()} == {
        name: {action.option_strings[0] for action in parser._actions if action.option_strings} - {"-h"}
        for name, parser in commands.choices.items()
    }
    unlisted = {key for key in RecipeArguments.__annotations__ if f"`{key}`" not in page("recipes.md")}
    assert unlisted == {"reward_model_name_or_path"}  # It is one of `trl grpo`.


def test_the_trackers_page_has_each_key_that_is_sent_to_wandb():
    sent = {key for key in vars(wandb_tracker).values() if isinstance(key, str) and key.startswith("guard/")}
    assert set(re.findall(r"`(guard/\w+)`", page("trackers.md"))) == sent


def test_the_symptoms_name_real_codes():
    assert set(re.findall(r"`([a-z]+\.[a-z_]+)`", page("symptoms.md"))) <= set(CODES)


def test_every_logged_metric_is_explained(tmp_path):
    trainer = everything(tmp_path, max_steps=4)
    trainer.train()
    documented = []
    for pattern in re.findall(r"`(guard/[^`]+)`", page("metrics.md")):
        documented.append(re.sub(r"\{(.*?)\}", lambda match: f"({match[1].replace(',', '|')})", pattern))
    keys = {key for entry in trainer.state.log_history for key in entry if key.startswith("guard/")}
    assert not {key for key in keys if not re.fullmatch("|".join(documented).replace("NAME", ".+"), key)}


def test_the_example_checks_run(tmp_path):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page("checks.md"), re.DOTALL):
        exec(example.partition("trainer = ")[0], names)
    trainer = train(
        tmp_path, checks=[names["mostly_truncated"], names["RewardRecord"](patience=0)], max_completion_length=2
    )
    assert {found.code for found in trainer.findings} - {"completion.truncated"} == {"mine.truncated", "mine.plateau"}


@pytest.mark.parametrize(
    "path",
    [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))],
    ids=lambda path: path.name,
)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
