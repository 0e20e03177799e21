"""The model that is saved and loaded again must be the one that was trained. Each fault has a twin that is quiet."""

import copy

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.support.outcomes import LEARNING
from tests.support.tiny import finding, load_model, problems, prompts, train
from trl_grpo_guard import read_run
from trl_grpo_guard.trainer.kept_model import _worse_checkpoint

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)
CODE = "checkpoint.wrong_model"
RISING = LEARNING | {"learning_rate": 6e-3, "max_steps": 10, "max_completion_length": 3}
CHOOSING = RISING | {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
CHOOSING |= {"eval_dataset": prompts(16), "per_device_eval_batch_size": 64}
WITHOUT_J = prompts(9).select([0, 3, 6] * 2)


def lora(**options):
    return LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)


def merged(dtype=torch.float32):
    return get_peft_model(load_model(dtype=dtype), lora(init_lora_weights=False)).merge_and_unload()


def merged_and_saved(folder):
    merged().save_pretrained(folder / "base", max_shard_size="30KB")
    return AutoModelForCausalLM.from_pretrained(folder / "base")


def with_a_trained_head(**options):
    model = get_peft_model(load_model(), lora(**options))
    if not options:
        model.lm_head.requires_grad_(True)
    return model


def resized():
    (model := load_model()).resize_token_embeddings(model.config.vocab_size - 1)
    return model


LOST = {
    "a first adapter merged in memory": lambda folder: {"model": merged(), "peft_config": lora()},
    "the same in bf16": lambda folder: {"model": merged(torch.bfloat16), "peft_config": lora()},
    "a head that is trained and not saved": lambda folder: {"model": with_a_trained_head()},
    "the base of an adapter in its place": lambda folder: {
        "model": get_peft_model(load_model(), lora()).base_model.model
    },
}
KEPT = {
    "the merged base saved first": lambda folder: {"model": merged_and_saved(folder), "peft_config": lora()},
    "a head in modules_to_save": lambda folder: {"model": with_a_trained_head(modules_to_save=["lm_head"])},
    "loaded in bf16": lambda folder: {"model": load_model(dtype=torch.bfloat16), "peft_config": lora(use_dora=True)},
    "PiSSA": lambda folder: {"peft_config": lora(init_lora_weights="pissa")},
    "resized embeddings": lambda folder: {"model": resized(), "peft_config": lora(), "train_dataset": WITHOUT_J},
    "a reference adapter": lambda folder: {"model": get_peft_model(load_model(), lora()), "beta": 0.1},
    "prompt tuning": lambda folder: {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)},
    "merged, and trained whole": lambda folder: {"model": merged().requires_grad_(True)},
}


@pytest.mark.parametrize("case", LOST | KEPT)
def test_weights_that_loading_would_not_bring_back_are_found(tmp_path, case):
    trainer = train(tmp_path, max_steps=1, **(LOST | KEPT)[case](tmp_path))
    assert (CODE in problems(trainer)) == (case in LOST)
    if case in LOST:
        assert [each.step for each in trainer.findings if each.code == CODE] == [0]
        assert trainer.verdict.status == "warning"
    if case in ("a first adapter merged in memory", "the merged base saved first", "PiSSA"):
        trainer.save_model(tmp_path / "kept")
        loaded, ids = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "kept"), torch.tensor([[9, 10, 11]])
        assert torch.allclose(loaded(ids).logits, trainer.model(ids).logits, atol=1e-4) == (case in KEPT)


BY_ANOTHER_METRIC = {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
THE_ONLY_ONE_LEFT = {"save_total_limit": 1, "metric_for_best_model": "reward", "greater_is_better": False}


@pytest.mark.parametrize(
    ("options", "harmless"),
    [(BY_ANOTHER_METRIC, {"load_best_model_at_end": False}), (THE_ONLY_ONE_LEFT, {"greater_is_better": True})],
    ids=["restored", "the only one left"],
)
def test_a_best_checkpoint_that_is_clearly_worse_than_the_last_is_found(tmp_path, options, harmless):
    """It is no fault if it is only named, or if it was chosen by the highest reward."""
    trainer = train(tmp_path, **CHOOSING | options)
    assert problems(trainer) == problems(read_run(tmp_path / "run")) == {CODE}
    assert finding(trainer, CODE).evidence["kept_step"] == 2
    assert _worse_checkpoint(trainer.args, trainer.state, eval_rows=16)
    vars(trainer.args).update(harmless)
    assert not _worse_checkpoint(trainer.args, trainer.state, eval_rows=16)


def test_any_checkpoint_will_do_where_the_run_learned_nothing(tmp_path):
    assert CODE not in problems(train(tmp_path, **CHOOSING | BY_ANOTHER_METRIC | {"learning_rate": 1e-7}))


@pytest.mark.parametrize("restores", [True, False])
def test_weights_that_a_callback_replaces_at_the_end_are_found(tmp_path, restores):
    class AtTheEnd(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            self.first = copy.deepcopy(model.state_dict())

        def on_train_end(self, args, state, control, model, **_):
            model.load_state_dict(self.first) if restores else model.to(torch.bfloat16).to(torch.float32)

    assert (CODE in problems(train(tmp_path, callbacks=[AtTheEnd()], **RISING))) == restores
