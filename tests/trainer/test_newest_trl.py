"""What TRL 1.21 changed: images in a batch, what `_generate` returns, named evaluation sets, tensor parallelism."""

import json

import pytest
import torch
from PIL import Image
from transformers import (
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from tests.support.processes import launch
from tests.support.samplers import Rollout
from tests.support.sharing import long_prompts, traced, what_was_saved, worst_error
from tests.support.tiny import (
    EOS,
    PAD,
    WORDS,
    early_letters,
    link,
    logged,
    make_tokenizer,
    problems,
    prompts,
    train,
    weights,
)
from trl_grpo_guard import GuardCallback, read_run
from trl_grpo_guard.trainer.compat import installed_trl

pytestmark = [pytest.mark.xdist_group("processes"), pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1)]
TEMPLATE = (
    "{% for m in messages %}<user> {% if m.content is string %}{{ m.content }} {% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endif %}{% endfor %}<agent>"
)


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    """The arguments for a tiny LLaVA, and rows that each have a picture of their own."""
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.response_template = None
    pictures = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = LlavaProcessor(pictures, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS) + 1, "pad_token_id": PAD, "eos_token_id": EOS}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(image_size=8, patch_size=4, initializer_range=0.2, **sizes),
        text_config=LlamaConfig(initializer_range=0.2, **sizes, **tokens),
        image_token_index=len(WORDS),
    )
    folder = tmp_path_factory.mktemp("llava")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = LlavaForConditionalGeneration(config)
    # It never writes the image token, which older TRLs neither ban nor survive.
    model.get_input_embeddings().weight.data[:, 0] = 3
    model.lm_head.weight.data[len(WORDS), 0] = -100
    model.save_pretrained(folder)
    rows = prompts(12, chat=True, image=lambda row: Image.new("RGB", (8, 8), (20 * row, 255 - 20 * row, 90)))
    options = {"model": str(folder), "processing_class": processor, "train_dataset": rows, "max_steps": 2, "beta": 0.1}
    return options | {"generation_kwargs": {}}


def test_a_healthy_vision_model_trains_as_in_stock_and_has_no_gap(tmp_path, vision):
    guarded = train(tmp_path, **vision)
    assert torch.equal(weights(guarded), weights(train(tmp_path, stock=True, **vision)))
    assert not problems(guarded) and link(guarded, "sampler").status == "ok"


@pytest.mark.parametrize("has_images", [True, False])
def test_a_vision_model_shares_only_rows_of_text(tmp_path, vision, has_images):
    """Rows with the same tokens may hold different images."""
    options = vision | {
        "reward_funcs": early_letters,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
    }
    if not has_images:
        options["train_dataset"] = long_prompts(chat=True)
    ours, stock = traced(tmp_path / "ours", **options), traced(tmp_path / "stock", stock=True, **options)
    assert worst_error(ours, stock) < 2e-5
    assert what_was_saved(ours).startswith("Prefixes are not shared, as the rows" if has_images else "Shared prefixes")


def test_routed_rows_keep_their_images_and_a_fault_beside_them_is_named(tmp_path, vision):
    def tied_for_some(prompts, completion_ids, **_):
        scores = early_letters(completion_ids)
        return [
            0.0 if "j" in str(prompt) and "j j" not in str(prompt) else s
            for prompt, s in zip(prompts, scores, strict=True)
        ]

    routed = train(tmp_path, group_routing=True, success_threshold=0.5, reward_funcs=tied_for_some, **vision)
    assert max(logged(routed, "guard/routing/refill_rounds")) > 0
    assert not problems(routed) and link(routed, "sampler").status == "ok"
    wrong = train(tmp_path, **vision | {"generation_kwargs": {"temperature": 0.5}})
    assert problems(wrong) == {"ratio.temperature"}


@pytest.mark.parametrize("routes", [False, True])
def test_a_rollout_func_with_fields_of_its_own_is_watched_at_every_step(tmp_path, routes):
    def roll_out(prompts, trainer):
        return Rollout()(prompts, trainer) | {"effort": list(range(len(prompts)))}

    def reward(effort, **columns):
        return early_letters(**columns)

    trainer = train(
        tmp_path, rollout_func=roll_out, reward_funcs=reward, group_routing=routes, success_threshold=0.5, swap_steps=1
    )
    assert len(logged(trainer, "guard/ratio/sampler_gap")) == 3 and not problems(trainer)


@pytest.mark.parametrize("by_callback", [False, True])
def test_each_of_a_dict_of_evaluation_sets_is_seen(tmp_path, by_callback):
    def reward(kind, **columns):
        return [{"low": 0.25, "high": 0.75}[kind[0]]] * len(kind) if kind[0] else early_letters(**columns)

    sets = {name: prompts(4, kind=[name] * 4) for name in ("low", "high")}
    callback = GuardCallback()
    trainer = train(
        tmp_path,
        stock=by_callback,
        callbacks=[callback],
        reward_funcs=reward,
        train_dataset=prompts(kind=lambda row: ""),
        eval_dataset=sets,
        eval_strategy="steps",
        eval_steps=1,
    )
    assert trainer.state.global_step == 3
    assert [callback.monitor.history[name].tail(3) for name in ("evaluation", "evaluation_set_2")] == [
        [0.25] * 3,
        [0.75] * 3,
    ]
    assert read_run(tmp_path / "run").verdict.step == 3


@pytest.mark.skipif(installed_trl() < (1, 21), reason="TRL has had tensor parallelism since 1.21")
def test_tensor_parallelism_counts_each_group_once_and_refuses_what_cannot_work(tmp_path):
    launch("tests.trainer.tensor_parallel_ranks", tmp_path, ranks=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first["weights"] == first["stock weights"] and first["problems"] == ["ratio.temperature"]
    assert first["groups"] == [4, 4, 4] and first["groups for the callback"] == 4
    assert first["tokens"] == first["tokens of one rank"]
    assert first["refused"] == ["group_routing", "shadow_dataset", "diagnose()"]
