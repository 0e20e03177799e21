"""The manual lists every setting, finding and metric, and its links and examples work."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from tests.support.everything import everything
from tests.support.tiny import train
from trl_grpo_guard.core.findings import CODES
from trl_grpo_guard.core.settings import GuardSettings

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_every_setting_is_listed_with_its_default():
    for item in fields(GuardSettings):
        default = "none" if item.default is None else f"`{item.default!r}`".replace("'", '"')
        assert f"| `{item.name}` | {default} |" in page("settings.md")


def test_every_finding_has_an_entry_and_every_code_in_the_source_is_known():
    assert re.findall(r"^\| `([a-z_]+\.[a-z_]+)`", page("findings.md"), re.MULTILINE) == list(CODES)
    source = "".join(path.read_text() for path in (ROOT / "trl_grpo_guard").rglob("*.py"))
    assert set(re.findall(r'(?:Finding|Cause)\(\s*"([a-z_.]+)"', source)) <= set(CODES)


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
    [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))],
    ids=lambda path: path.name,
)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []
