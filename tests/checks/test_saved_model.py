"""What is saved is what was trained. Each fault is on the real trainer."""

import copy

import pytest
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from tests.support import tiny
from tests.support.faults import small
from tests.support.tiny import finding, problems, train
from trl_grpo_guard import read_run

pytestmark = pytest.mark.tiny(share_prefixes=False)
SAVING = {"max_steps": 1, "max_completion_length": 3, "save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-6}
LORA = {"peft_config": LoraConfig(r=4, target_modules=["q_proj", "v_proj"]), "learning_rate": 1e-2}


def saving(export):
    def save_model(self, output_dir=None, _internal_call=False):
        export(copy.deepcopy(self.model)).save_pretrained(output_dir or self.args.output_dir)

    return {"save_model": save_model}


@pytest.mark.parametrize(
    ("export", "options", "words"),
    [
        (lambda model: model.unload(), LORA, "was not merged"),
        (lambda model: model.get_base_model(), LORA, "was not merged"),
        (lambda model: model.merge_and_unload(), LORA, None),
        (lambda model: model.merge_and_unload().bfloat16(), LORA, None),
        (lambda model: model, LORA, None),
        (lambda model: tiny.load_model(), {}, "not those in memory"),
        (lambda model: model.bfloat16(), {}, None),
    ],
)
def test_a_checkpoint_that_lacks_the_training_is_not_shipped(subclass, tmp_path, export, options, words):
    trainer = subclass(saving(export), **SAVING | options)
    assert problems(trainer) == ({"checkpoint.wrong_model"} if words else set())
    assert (trainer.best_checkpoint is None) == (read_run(tmp_path / "run").best_checkpoint is None) == bool(words)
    assert not words or words in finding(trainer, "checkpoint.wrong_model").summary


def test_a_callback_that_writes_over_the_adapter(tmp_path):
    class Stale(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.first = copy.deepcopy(model)

        def on_save(self, args, state, *_, **__):
            self.first.save_pretrained(f"{args.output_dir}/checkpoint-{state.global_step}")

    assert problems(train(tmp_path, callbacks=[Stale()], **SAVING | LORA)) == {"checkpoint.wrong_model"}


def test_a_second_adapter_is_compared_with_its_own_folder(tmp_path):
    model = get_peft_model(tiny.load_model(), copy.deepcopy(LORA["peft_config"]))
    model.add_adapter("second", copy.deepcopy(LORA["peft_config"]))
    model.set_adapter("second")
    assert not problems(train(tmp_path, model=model, **SAVING))


@pytest.mark.parametrize("merges", [False, True])
def test_the_save_after_training_changes_the_stored_verdict(subclass, tmp_path, merges):
    trainer = subclass(saving(lambda model: model.merge_and_unload() if merges else model.unload()), **LORA | small(2))
    trainer.save_model()
    for watcher in (trainer, read_run(tmp_path / "run")):
        assert watcher.verdict.lead == ("" if merges else "checkpoint.wrong_model")
