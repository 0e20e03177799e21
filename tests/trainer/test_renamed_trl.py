"""TRL's next release, as copies of the installed trainer in which one name has been changed throughout."""

import json
import re
import shutil
from pathlib import Path

import pytest
import trl

from tests.support.everything import fingerprint
from tests.support.processes import launch
from tests.support.tiny import train
from tests.trainer.renamed_trl import OPTIONS

pytestmark = pytest.mark.xdist_group("processes")
# The name, and the parts of the guard that need it.
RENAMED = {
    "split_tensor_dict": [],
    "use_adapter": ["reference"],
    "_generate_single_turn": ["sampler", "teaching"],
    "_get_per_token_logps_and_entropies": ["loss"],
    "_calculate_rewards": ["rollouts"],
    '"old_per_token_logps"': ["loss"],
    '"completion_mask"': ["rollouts"],
    "_pending_metrics": ["extra rollouts", "rollback"],
}


def copying_with_another(name):
    """A function for `copytree`. Most files stay as they are, and keep their bytecode."""
    other = name.replace(name.strip('"'), name.strip('"') + "_v2")

    def copy(source, target):
        text = Path(source).read_text() if source.endswith(".py") else ""
        if name in text:
            Path(target).write_text(re.sub(rf"(?<!\w){name}(?!\w)", other, text))
        else:
            shutil.copy2(source, target)

    return copy


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    results = {}
    for name in RENAMED:
        folder = tmp_path_factory.mktemp("renamed")
        shutil.copytree(Path(trl.__file__).parent, folder / "trl", copy_function=copying_with_another(name))
        printed = launch("tests.trainer.renamed_trl", folder, TRL_GRPO_GUARD_STRICT=0)
        results[name] = json.loads(printed.splitlines()[-1])
    return results


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return fingerprint(train(tmp_path_factory.mktemp("stock"), stock=True, **OPTIONS))


@pytest.mark.parametrize("name", RENAMED)
def test_the_job_trains_as_stock_does_and_gets_a_verdict(results, stock, name):
    result = results[name]
    assert result["weights"] == stock and result["verdict at"] == result["stored verdict at"] == 4
    assert result["findings"] == [["guard.reduced", part] for part in RENAMED[name]]
    assert result["resumed"] == stock


@pytest.mark.parametrize("name", RENAMED)
def test_only_the_part_that_cannot_attach_is_off(results, name):
    compares = {"sampler", "loss", "rollouts"}.isdisjoint(RENAMED[name])
    assert results[name]["sampler"] == ("ok" if compares else "not checked")
    assert results[name]["has rollouts"] == ("rollouts" not in RENAMED[name])


def test_a_setting_that_changes_training_is_refused_by_name_or_works(results):
    assert {name: result["refused"] for name, result in results.items()} == {
        "split_tensor_dict": [],
        "use_adapter": ["group_routing"],
        "_generate_single_turn": [],
        "_get_per_token_logps_and_entropies": ["group_routing", "adaptive_beta"],
        "_calculate_rewards": ["group_routing", "adaptive_beta", "max_rollbacks"],
        '"old_per_token_logps"': ["group_routing", "adaptive_beta"],
        '"completion_mask"': ["group_routing", "adaptive_beta", "max_rollbacks"],
        "_pending_metrics": ["max_rollbacks"],
    }
