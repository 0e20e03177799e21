"""`share_prefixes` gives stock TRL's gradient with less work, or takes the plain pass and says why."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

from tests.support.sharing import always_sharing, half_tied, long_prompts, traced, what_was_saved, worst_error
from tests.support.tiny import (
    CHECKPOINTING,
    load_model,
    logged,
    look,
    make_trainer,
    model_folder,
    problems,
    train,
    weights,
)
from trl_grpo_guard import GuardedGRPOTrainer
from trl_grpo_guard.trainer import experiments, shared_model

pytestmark = pytest.mark.tiny(max_completion_length=4)
TOLERANCE = 5e-5  # Over several steps, rounding also moves the weights apart.
KEEPING_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
# A loss's normaliser shows in one step, if its completions differ in length.
ONE_STEP = ACCUMULATED | {"max_steps": 1, "max_completion_length": 8}
REUSED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "steps_per_generation": 4}


def lora(**options):
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options)


def both(tmp_path, **options):
    stock = traced(tmp_path / "stock", stock=True, **options)
    return traced(tmp_path / "ours", **options), stock


def assert_same_for_less(ours, stock, share=0.8):
    assert worst_error(ours, stock) < TOLERANCE
    assert ours.seen.positions < share * stock.seen.positions
    assert what_was_saved(ours).startswith("Shared prefixes left out")


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        *((name, {}) for name in ("qwen2", "qwen3", "phi3", "olmo2", "granite", "smollm3", "gpt_neox", "mixtral")),
        ("llama", {"num_key_value_heads": 1}),
        ("mistral", {"sliding_window": 5}),
        ("gemma3_text", {"sliding_window": 5, "tie_word_embeddings": False}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"sliding_window": 5}),
    ],
)
def test_an_architecture_gets_stocks_gradient(tmp_path, architecture, overrides):
    ours, stock = both(tmp_path, model=model_folder(architecture, **overrides), max_steps=1)
    assert_same_for_less(ours, stock, share=0.6)
    assert not problems(ours)


def test_rope_that_goes_by_the_width_sees_the_padded_width(tmp_path):
    def model():
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
        return AutoModelForCausalLM.from_pretrained(model_folder(), rope_parameters=rope, max_position_embeddings=8)

    options = {"pad_to_multiple_of": 12, "max_steps": 1}
    stock = traced(tmp_path / "stock", stock=True, model=model(), **options)
    ours = traced(tmp_path / "ours", model=model(), ratio_audit=False, **options)
    assert_same_for_less(ours, stock)


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": name} | ONE_STEP for name in ("grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")),
        {"entropy_coef": 0.1} | ONE_STEP,
        {"top_entropy_quantile": 0.5} | ONE_STEP,
        # Where every token goes to every expert, the auxiliary loss has no gradient.
        {"model": model_folder("mixtral", num_local_experts=4), "router_aux_loss_coef": 0.5} | ONE_STEP,
        {"beta": 0.1, "num_iterations": 2, "max_steps": 5} | REUSED,
        {"importance_sampling_level": "sequence", "max_steps": 3} | REUSED,
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 6, "steps_per_generation": 4},
        {"peft_config": lora(), "beta": 0.1, CHECKPOINTING: False},
        {f"{CHECKPOINTING}_kwargs": {"use_reentrant": True}},
        {f"{CHECKPOINTING}_kwargs": {"use_reentrant": False, "context_fn": KEEPING_PRODUCTS}},
        {"mask_truncated_completions": True, "max_completion_length": 16},
        {"model_init_kwargs": {"attn_implementation": "eager"}},
        {"tools": [look], "train_dataset": long_prompts(chat=True), "max_completion_length": 16},
        {"generation_kwargs": {"num_beams": 2}, "max_completion_length": 40, "max_steps": 1, "entropy_coef": 0.1},
    ],
    ids=lambda options: ",".join(f"{name}={value!s:.8}" for name, value in list(options.items())[:2]),
)
def test_a_setting_gets_stocks_gradient_and_logs(tmp_path, options):
    ours, stock = both(tmp_path, **options)
    assert_same_for_less(ours, stock)
    assert logged(ours, "reward") == logged(stock, "reward")
    # TRL's means are over micro-batches, which hold other rows.
    closeness = 0.05 if "gradient_accumulation_steps" in options else 1e-4
    assert logged(ours, "entropy") == pytest.approx(logged(stock, "entropy"), rel=closeness)


@pytest.mark.parametrize(
    "options",
    [
        {"group_routing": True, "success_threshold": 0.9, "beta": 0.1} | ACCUMULATED,
        {"importance_sampling_level": "sequence_token", "max_steps": 3} | REUSED,
        {"importance_sampling_level": "turn", "kl_mode": "reward", "beta": 0.1, "max_steps": 3} | REUSED,
        {"step_reward_funcs": lambda completion_ids, **_: [[(0, float(ids[0] % 2))] for ids in completion_ids]},
        {"model": model_folder("gpt2")},  # whose positions the guard mends
    ],
    ids=["routing", "sequence_token", "turn", "step rewards", "absolute positions"],
)
def test_the_guards_own_settings_get_the_same_gradient(tmp_path, options):
    assert_same_for_less(traced(tmp_path / "on", **options), traced(tmp_path / "off", share_prefixes=False, **options))


def test_switched_off_it_gives_stocks_weights_bit_for_bit(tmp_path):
    off, stock = traced(tmp_path / "off", share_prefixes=False), traced(tmp_path / "stock", stock=True)
    assert torch.equal(weights(off), weights(stock)) and off.seen.positions == stock.seen.positions
    assert re.fullmatch(r"A step's time: sampling \d+%, rewards \d+%, training \d+%\.", what_was_saved(off))


def test_a_group_stays_in_one_micro_batch(tmp_path):
    def positions(loss_type):
        options = {"loss_type": loss_type, "beta": 0.1} | ACCUMULATED
        return traced(tmp_path / loss_type, **options).seen.positions_with_gradient

    assert positions("dapo") < 0.8 * positions("bnpo")


def test_tied_groups_get_no_backward_pass(tmp_path):
    skipping, with_kl = traced(tmp_path / "skipping"), traced(tmp_path / "kl", beta=1e-9)
    assert skipping.seen.positions_with_gradient < 0.6 * with_kl.seen.positions_with_gradient
    assert "of the rollouts needed no backward pass" in what_was_saved(skipping)
    assert "backward" not in what_was_saved(with_kl)


def test_adam_takes_its_step_where_every_group_ties(tmp_path):
    def first_step_only(completion_ids, ties, trainer_state, **kwargs):
        return half_tied(completion_ids, [tied or trainer_state.global_step > 0 for tied in ties])

    ours, stock = both(
        tmp_path, reward_funcs=first_step_only, optim="adamw_torch", learning_rate=1e-3, adam_epsilon=1e-4
    )
    assert not ours.seen.by_step[1].any() and len(ours.seen.by_step[1]) == len(weights(ours))
    assert torch.allclose(weights(ours), weights(stock), atol=1e-6)


def test_a_subclasss_own_term_reaches_tied_rows(tmp_path, monkeypatch):
    by_trl = GRPOTrainer._compute_loss

    def with_a_baseline(self, model, inputs):
        return by_trl(self, model, inputs | {"advantages": inputs["advantages"] + 0.5})

    monkeypatch.setattr(GRPOTrainer, "_compute_loss", with_a_baseline)
    assert_same_for_less(*both(tmp_path, **ACCUMULATED))


def test_a_subclasss_own_scorer_is_shared(tmp_path, monkeypatch):
    def score(self, model, input_ids, attention_mask, logits_to_keep, *args, **kwargs):
        options = {"attention_mask": attention_mask, "logits_to_keep": logits_to_keep + 1, "use_cache": False}
        logps = model(input_ids=input_ids, **options).logits[:, :-1].log_softmax(dim=2)
        return logps.gather(2, input_ids[:, -logits_to_keep:, None])[..., 0], -(logps.exp() * logps).sum(dim=2), None

    def with_that_scorer(trainer):
        trainer._get_per_token_logps_and_entropies = MethodType(score, trainer)

    monkeypatch.setattr(GuardedGRPOTrainer, "_get_per_token_logps_and_entropies", score)
    ours, stock = traced(tmp_path / "ours"), traced(tmp_path / "stock", with_that_scorer, stock=True)
    assert_same_for_less(ours, stock, share=0.5)


def mix_with_the_token_before(trainer):
    """A layer that the config does not tell of."""
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out + 0.01 * out.cumsum(dim=1))


def need_square_masks(trainer):
    def check(module, args, kwargs):
        mask = kwargs["attention_mask"]
        assert mask is None or mask.size(2) == kwargs["hidden_states"].size(1), "a row for each query"

    trainer.model.model.layers[1].self_attn.register_forward_pre_hook(check, with_kwargs=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": model_folder("lfm2")}, "the model has conv layers"),
        ({"model": model_folder("bloom")}, "the model has an attention of its own"),
        ({"model": model_folder("gpt2"), "score_with_positions": False}, "log-probs differed by"),
        ({"then": mix_with_the_token_before}, "log-probs differed by"),
        ({"then": need_square_masks}, "a trial raised AssertionError: a row for each query"),
        ({"peft_config": lora(lora_dropout=0.5), "disable_all_dropout": False}, "dropout or noise"),
        ({"neftune_noise_alpha": 5.0}, "dropout or noise"),
        ({"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, "this kind of adapter"),
        ({"then": lambda trainer: trainer.model.model.norm.compile(backend="eager")}, "the model is compiled"),
    ],
    ids=["hybrid", "alibi", "positions", "hidden mixing", "raises", "dropout", "neftune", "prompt tuning", "compiled"],
)
def test_where_it_would_differ_it_takes_the_plain_pass(tmp_path, options, reason):
    ours = traced(tmp_path / "on", max_steps=1, **options)
    assert worst_error(ours, traced(tmp_path / "off", max_steps=1, share_prefixes=False, **options)) < TOLERANCE
    assert what_was_saved(ours).startswith(f"Prefixes are not shared, as {reason}")


def test_an_error_in_a_later_pass_costs_only_the_sharing(tmp_path, monkeypatch):
    def fail_from_the_second_step(trainer):
        def check(module, args, kwargs):
            assert not (trainer.state.global_step and "prefix_tree" in kwargs), "planted"

        trainer.model.model.layers[1].register_forward_pre_hook(check, with_kwargs=True)

    monkeypatch.delenv("TRL_GRPO_GUARD_STRICT")
    ours, stock = both(tmp_path, then=fail_from_the_second_step, max_steps=3)
    assert worst_error(ours, stock) < TOLERANCE
    assert [(found.code, found.step) for found in ours.findings] == [("guard.internal_error", 2)]
    assert what_was_saved(ours).startswith("Prefixes are not shared, as a shared pass failed")


def test_the_ratio_audit_sees_sharing_that_goes_wrong_after_its_trial(tmp_path):
    def spoil_the_second_step(trainer):
        def spoil(module, args, kwargs, output):
            return 1.5 * output if "prefix_tree" in kwargs and trainer.state.global_step else output

        trainer.model.model.layers[0].register_forward_hook(spoil, with_kwargs=True)

    assert problems(traced(tmp_path, spoil_the_second_step)) == {"ratio.unexplained"}


def test_an_error_that_only_real_rows_show_is_caught_before_the_first_loss(tmp_path):
    def spoil_long_rows(trainer):
        def spoil(module, args, kwargs, output):
            is_long = "prefix_tree" in kwargs and max(kwargs["prefix_tree"].path_sizes) > 17
            return 1.5 * output if is_long else output

        for model in (trainer.model, trainer.ref_model):
            model.model.layers[0].register_forward_hook(spoil, with_kwargs=True)

    ours, stock = both(tmp_path, then=spoil_long_rows, beta=0.1)
    assert worst_error(ours, stock) < TOLERANCE and "log-probs differed" in what_was_saved(ours)


def test_a_wrong_cache_fails_the_trial(tmp_path, monkeypatch):
    unpack = shared_model._unpack_cache
    monkeypatch.setattr(shared_model, "_unpack_cache", lambda packed, nodes, cache: unpack(packed, 0 * nodes, cache))
    assert "hidden states differed" in what_was_saved(traced(tmp_path, max_steps=1))


def test_a_subclass_that_works_on_micro_batches_gets_trls(tmp_path, monkeypatch):
    class Whitening(GRPOTrainer):
        def _prepare_inputs(self, batch):
            inputs = super()._prepare_inputs(batch)
            return inputs | {"advantages": inputs["advantages"] - inputs["advantages"].mean()}

    monkeypatch.setattr("tests.support.tiny.GRPOTrainer", Whitening)
    monkeypatch.setattr("tests.support.tiny.GuardedGRPOTrainer", type("Both", (GuardedGRPOTrainer, Whitening), {}))
    assert worst_error(*both(tmp_path, **ACCUMULATED)) < TOLERANCE


def test_rollout_code_may_score_and_generate_in_threads(tmp_path):
    def roll_out(texts, trainer):
        def answer(ids):
            return trainer.model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[
                0, len(ids) :
            ].tolist()

        prompt_ids = trainer.processing_class(texts)["input_ids"]
        with ThreadPoolExecutor(4) as threads:
            answers = [[9 + row % 10, *ids] for row, ids in enumerate(threads.map(answer, prompt_ids))]
        starts = torch.tensor([ids[:8] for ids in prompt_ids])
        with torch.no_grad():
            logps = trainer._get_per_token_logps_and_entropies(trainer.model, starts, torch.ones_like(starts), 4)[0]
        assert logps.shape == (len(texts), 4)
        return {"prompt_ids": prompt_ids, "completion_ids": answers, "logprobs": None}

    assert_same_for_less(*both(tmp_path, rollout_func=roll_out, max_steps=1), share=1)


def test_a_window_that_is_only_in_the_mask_is_not_lost(tmp_path):
    """It is longer than the rows of the trial."""
    ours, stock = both(tmp_path, model=model_folder("qwen2_moe", use_sliding_window=True, sliding_window=18))
    assert worst_error(ours, stock) < TOLERANCE


def test_a_tiny_model_with_short_prompts_saves_little(tmp_path):
    assert what_was_saved(train(tmp_path)).startswith("Prefixes are not shared, as that would have saved little")


@pytest.mark.parametrize(("error", "is_shared"), [(0.002, True), (0.1, False)])
def test_a_model_that_is_sure_of_itself_may_round_its_large_logits(tmp_path, error, is_shared):
    def with_an_error(module, args, kwargs, output):
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        return output * (1 + error * noise) if "prefix_tree" in kwargs else output

    model = load_model(dtype=torch.bfloat16)
    model.model.norm.weight.data *= 8
    model.model.layers[-1].register_forward_hook(with_an_error, with_kwargs=True)
    trainer = make_trainer(tmp_path, model=model, bf16=True)
    trainer._sharing.prove()
    assert (trainer._sharing.why_not is None) == is_shared, trainer._sharing.why_not


def test_it_shares_in_bfloat16(tmp_path):
    ours = traced(tmp_path, model=load_model(dtype=torch.bfloat16), bf16=True, peft_config=lora())
    assert what_was_saved(ours).startswith("Shared prefixes") and not problems(ours)


@pytest.mark.parametrize(("options", "codes"), [({}, set()), ({"top_p": 0.995}, {"ratio.truncated_sampling"})])
def test_a_gap_of_rounding_alone_needs_no_experiment(tmp_path, monkeypatch, options, codes):
    trials, run_trials = [], experiments.run_trials
    monkeypatch.setattr(experiments, "run_trials", lambda *given: trials.append(given) or run_trials(*given))
    ours = train(tmp_path, bf16=True, max_steps=1, **options)
    assert 1e-3 < logged(ours, "guard/ratio/sampler_gap")[0] < 0.04
    assert len(trials) == len(codes) and {found.code for found in ours.findings} >= (codes or {"ratio.precision"})


def test_evaluation_is_shared_and_leaves_the_model_as_it_was(tmp_path):
    ours, stock = both(tmp_path, eval_dataset=long_prompts(), per_device_eval_batch_size=32, beta=0.1, max_steps=1)
    before, scores = [ours.seen.positions, stock.seen.positions], []
    for trainer in (ours, stock):
        torch.manual_seed(0)
        with always_sharing():
            scores.append({key: value for key, value in trainer.evaluate().items() if key in ("eval_loss", "eval_kl")})
    assert scores[0] and scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert ours.seen.positions - before[0] < 0.5 * (stock.seen.positions - before[1])
    assert "forward" not in vars(ours.model.model) and ours.model.config._attn_implementation == "sdpa"


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1} | ACCUMULATED
    unbroken = traced(tmp_path / "unbroken", **options)
    checkpoint = str(tmp_path / "unbroken/run/checkpoint-1")
    resumed = traced(tmp_path / "resumed", resume_from_checkpoint=checkpoint, **options)
    assert len(resumed.seen.by_step) == 2 and torch.equal(weights(resumed), weights(unbroken))
