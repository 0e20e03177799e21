"""Each private name and shape of TRL and transformers that the guard relies on. Run this first on a new release."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from transformers import LogitsProcessorList
from trl import GRPOTrainer

from tests.support.samplers import Rollout
from tests.support.tiny import finding, logged, look, make_trainer, problems, prompts, train
from trl_grpo_guard.trainer import compat
from trl_grpo_guard.trainer.loss import OwnKL

pytestmark = pytest.mark.tiny(num_hidden_layers=1)
METHODS = {name for part in compat.PARTS.values() for name in part.methods}
NAMES = {name for part in compat.PARTS.values() for name in part.names}


def spy_on(trainer, name):
    method, calls = getattr(trainer, name), []
    setattr(trainer, name, lambda *args, **kwargs: calls.append(result := method(*args, **kwargs)) or result)
    return calls


def test_the_private_names_and_shapes(tmp_path):
    assert compat.missing_parts() == {}

    class Environment:
        def reset(self, **row):
            return None

    options = {"tools": [look], "environment_factory": Environment, "train_dataset": prompts(chat=True)}
    trainer = make_trainer(tmp_path, stock=True, beta=0.1, num_iterations=2, max_steps=1, **options)
    calls = {name: spy_on(trainer, name) for name in METHODS if name.startswith(("_gen", "_calc", "_get_per"))}
    built = spy_on(trainer.model, "_get_logits_processor")
    trainer.train()

    assert {name for name in NAMES if not hasattr(trainer, name)} <= {"_last_loaded_step"}
    assert isinstance(built[0], LogitsProcessorList) and len(built) == len(calls["_generate_single_turn"])
    completion_ids, logps, *rest = calls["_generate_single_turn"][0]
    assert (len(completion_ids), logps, len(rest)) == (16, None, compat.installed_trl() >= (1, 17))
    prompt_ids, completion_ids, tool_mask, completions, logps, *rest = calls["_generate"][0]
    [extra_fields] = [value for value in rest if isinstance(value, dict)]
    assert (len(prompt_ids), len(completions), logps, extra_fields) == (16, 16, None, {})
    assert list(map(len, tool_mask)) == list(map(len, completion_ids))
    assert calls["_calculate_rewards"][0].shape == (16, 1)
    batch = calls["_generate_and_score_completions"][0]
    per_token = ("completion_ids", "completion_mask", "tool_mask", "old_per_token_logps", "ref_per_token_logps")
    assert set(batch) == {"prompt_ids", "prompt_mask", "advantages", "num_items_in_batch", *per_token}
    assert len({batch[key].shape for key in per_token}) == 1 and batch["num_items_in_batch"].dim() == 0
    assert [len(scores) for scores in calls["_get_per_token_logps_and_entropies"]] == [3, 3, 3]
    assert [len(trainer._logs[name]) for name in ("prompt", "completion", "advantages")] == [16] * 3
    assert set(trainer._metrics) == {"train", "eval"} and list(trainer._environment_pool) == [None]


def test_the_loss_reads_its_inputs_after_the_forward_pass_and_multiplies_beta_by_the_kl(tmp_path):
    trainer = make_trainer(tmp_path, stock=True, beta=0.1, rollout_func=Rollout(), per_device_eval_batch_size=4)
    trainer.model.eval()
    batch = trainer._generate_and_score_completions([{"prompt": "a b"} for _ in range(4)])
    score = trainer._get_per_token_logps_and_entropies

    def score_then_shape(*args, **kwargs):
        scores = score(*args, **kwargs)
        batch["advantages"], batch["old_per_token_logps"] = torch.ones_like(scores[0]), scores[0].detach() + 0.1
        trainer.beta.estimate = torch.full_like(scores[0], 30.0)
        return scores

    trainer._get_per_token_logps_and_entropies, trainer.beta = score_then_shape, OwnKL(0.1)
    assert trainer._compute_loss(trainer.model, batch).item() == pytest.approx(3 - 0.904837)


def private_names_used(source):
    """All but those that a class of our own has on itself."""
    tree, names = ast.parse(source), set()
    trainers = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and ast.unparse(node.bases).endswith("Trainer")
    ]
    in_a_trainer = {node for cls in trainers for node in ast.walk(cls)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (ast.unparse(node.value) != "self" or node in in_a_trainer):
            names.add(node.attr)
        elif isinstance(node, ast.FunctionDef) and node in in_a_trainer:
            names.add(node.name)
        elif isinstance(node, ast.keyword | ast.Constant):
            names.add(node.arg if isinstance(node, ast.keyword) else node.value)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith(("trl.", "transformers")):
            names |= {alias.name for alias in node.names}
    return {name for name in names if isinstance(name, str) and re.fullmatch(r"_[a-z]\w*", name)}


def without_declarations(path):
    return re.sub(r"(?ms)^(PARTS|OPTIONAL) = \{.*?^\}", "", path.read_text())


def test_no_helper_of_trls_is_imported_at_the_top_of_a_module():
    sources = "".join(path.read_text() for path in Path(compat.__file__).parents[1].rglob("*.py"))
    imported = {name for line in re.findall(r"(?m)^from trl\b\S* import (.*)", sources) for name in line.split(", ")}
    assert imported <= {"GRPOConfig", "GRPOTrainer", "DatasetMixtureConfig", "ModelConfig", "ScriptArguments"}


def test_every_private_name_that_is_used_is_declared():
    classes = [*GRPOTrainer.__mro__[:-1], *map(pkgutil.resolve_name, compat.OPTIONAL)]
    sources = "".join(Path(inspect.getfile(cls)).read_text() for cls in classes)
    theirs = set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", sources))
    declared = METHODS.union(NAMES, *compat.OPTIONAL.values())
    package = Path(compat.__file__).parents[1]
    paths = {path for part in ("trainer", "report", "cli", "demo") for path in (package / part).rglob("*.py")}
    used = {name for path in paths for name in private_names_used(without_declarations(path))}
    assert (used & theirs) - declared == set()
    assert {name for name in declared if name.startswith("_")} - used == set()
    assert private_names_used("trainer._tr_loss, patched(trainer, _wrap_model=0)") <= theirs - declared


def test_continuous_batching_is_reported_as_not_checked(tmp_path):
    settings = {"num_blocks": 64, "block_size": 16, "max_batch_tokens": 256}
    trainer = train(
        tmp_path,
        use_transformers_continuous_batching=True,
        transformers_continuous_batching_config=settings,
        max_steps=1,
    )
    sampler = next(link for link in trainer.verdict.links if link.name == "sampler")
    assert (sampler.status, logged(trainer, "guard/ratio/sampler_gap")) == ("not checked", [])
    assert "continuous batching" in sampler.detail


def test_the_advice_on_rounded_updates_works_under_continuous_batching(tmp_path, monkeypatch):
    # Under autocast, accelerate takes transformers' paged cache for a tensor, and raises.
    monkeypatch.setattr("accelerate.utils.operations.convert_to_fp32", lambda outputs: outputs)
    options = {"use_transformers_continuous_batching": True, "learning_rate": 1e-6, "max_steps": 2}
    options["max_completion_length"] = 3
    options["transformers_continuous_batching_config"] = {"num_blocks": 64, "block_size": 16, "max_batch_tokens": 256}
    cast = train(tmp_path / "cast", bf16=True, **options)
    assert cast.model.dtype == torch.bfloat16 and "so set them or" in finding(cast, "update.no_effect").fix
    assert problems(train(tmp_path / "kept", bf16=False, **options)) == set()


def test_under_continuous_batching_each_shadow_row_gets_a_score(tmp_path):
    scores = []
    train(
        tmp_path,
        use_transformers_continuous_batching=True,
        transformers_continuous_batching_config={"num_blocks": 64, "block_size": 16, "max_batch_tokens": 256},
        shadow_dataset=prompts(54).select(range(32, 54)),
        checks=lambda record: scores.extend(record.shadow.scores),
        max_steps=1,
    )
    assert len(scores) == 22
