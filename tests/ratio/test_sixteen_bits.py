"""Faults that are no larger than 16-bit rounding, and rounding that is no fault."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.samplers import Rollout
from tests.support.tiny import WORDS, load_model, logged, make_trainer, problems, train
from trl_grpo_guard.ratio import causes
from trl_grpo_guard.ratio.sampler_fit import Observations, SamplerModel
from trl_grpo_guard.trainer.scoring import rounding_of

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=4, num_hidden_layers=1)
FLOOR = 0.1


def observed(sampler, seed, tokens=200, vocabulary=2000, rounding=0.04):
    """Logits of a real model's size and shape, which the sampler sees with 16-bit errors."""
    generator = torch.Generator().manual_seed(seed)
    steepness = 1.2 + 2 * torch.rand(tokens, 1, generator=generator)
    logits = 20 - steepness * torch.arange(1, vocabulary + 1).log()
    rounded = logits + rounding * torch.randn(logits.shape, generator=generator)
    allowed = (rounded / sampler.temperature).softmax(dim=1)
    allowed[:, sampler.top_k or vocabulary :] = 0
    allowed[allowed.cumsum(dim=1) - allowed >= sampler.top_p] = 0
    chosen, seen = allowed.multinomial(1, generator=generator)[:, 0], torch.zeros_like(logits, dtype=torch.bool)
    return Observations(logits, seen, chosen, Observations(rounded, seen, chosen, chosen).predict(sampler))


@pytest.mark.parametrize("seed", range(10))
def test_rounding_alone_needs_no_fit(monkeypatch, seed):
    monkeypatch.setattr(causes, "fit_sampler", None)
    data = observed(SamplerModel(1.0), seed)
    assert causes._explain_black_box(data, 1.0, causes.EarlierGaps(), FLOOR, 0.0) == SamplerModel(1.0)


@pytest.mark.parametrize(
    ("sampler", "code"),
    [
        (SamplerModel(1.0, top_p=0.95), "ratio.truncated_sampling"),
        (SamplerModel(1.0, top_k=20), "ratio.truncated_sampling"),
        (SamplerModel(0.95), "ratio.temperature"),
    ],
)
def test_a_fault_under_the_floor_is_named_by_its_pattern(sampler, code):
    data = observed(sampler, 0)
    assert data.error(SamplerModel(1.0)) < FLOOR
    fitted = causes._explain_black_box(data, 1.0, causes.EarlierGaps(), FLOOR, 0.0)
    assert [cause.code for cause in causes._fitted_causes(data, fitted, 1.0)] == [code]


def test_logits_that_rounded_weights_scale_by_a_hair_are_no_fault():
    data = observed(SamplerModel(1.01), 0, rounding=0.004)
    assert data.pattern(SamplerModel(1.0)) > 0.25
    assert causes._explain_black_box(data, 1.0, causes.EarlierGaps(), FLOOR, 0.0) == SamplerModel(1.0)


def test_a_cured_warning_clears_and_rounding_is_said_once(tmp_path):
    sampler = Rollout(sync_every=1, dtype=torch.bfloat16)

    def faulty_for_a_while(prompts, trainer):
        sampler.sampling = {"temperature": 0.9} if 3 <= trainer.state.global_step < 6 else {}
        return sampler(prompts, trainer)

    trainer = train(tmp_path, rollout_func=faulty_for_a_while, max_steps=9, learning_rate=1e-5)
    assert [found.code for found in trainer.findings] == ["ratio.precision", "ratio.temperature"]
    assert next(link.status for link in trainer.verdict.links if link.name == "sampler") == "ok"


@pytest.mark.parametrize(
    ("dtype", "sync_every", "found"),
    [(torch.bfloat16, 1, set()), (torch.float16, 1, set()), (torch.bfloat16, 99, {"ratio.stale_sampler"})],
)
def test_a_sampler_that_only_rounds_its_weights_is_not_stale(tmp_path, dtype, sync_every, found):
    """The first weights fit into 16 bits, as a published model's do, so at first the two agree exactly."""

    class Rounding(Rollout):
        def _model(self, trainer):
            return super()._model(trainer).to(dtype).float()

    model = load_model(num_hidden_layers=1).to(torch.bfloat16).float()
    trainer = train(tmp_path, model=model, rollout_func=Rounding(sync_every=sync_every), max_steps=3)
    assert problems(trainer) == found and max(logged(trainer, "guard/ratio/sampler_gap")) > 1e-3


@pytest.mark.parametrize(
    ("architecture", "noise"),
    [
        ("falcon", {"hidden_dropout": 0.2}),
        ("falcon", {"attention_dropout": 0.2, "parallel_attn": False}),
        ("mixtral", {"router_jitter_noise": 0.2, "num_key_value_heads": 2, "intermediate_size": 32}),
    ],
)
def test_disable_all_dropout_removes_other_kinds_of_noise_and_leaves_the_config(tmp_path, architecture, noise):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(WORDS)}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **sizes | noise)).train()
    ids = torch.arange(8)[None]
    assert not torch.equal(model(ids).logits, model(ids).logits)
    trainer = train(tmp_path, model=model, disable_all_dropout=True, max_steps=1)
    assert torch.equal(model.train()(ids).logits, model(ids).logits) and not problems(trainer)
    assert noise.items() <= model.config.to_dict().items()


@pytest.mark.parametrize(
    ("flags", "rounding"),
    [({"allow_tf32": True}, 2**-11), ({"allow_tf32": False}, 2**-24), ({"fp32_precision": "tf32"}, 2**-11)],
)
def test_tf32_is_read_on_old_and_new_torch(tmp_path, monkeypatch, flags, rounding):
    trainer = make_trainer(tmp_path)
    monkeypatch.setattr(type(trainer.accelerator), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.backends.cuda, "matmul", type("Flags", (), flags))
    assert rounding_of(trainer.model, trainer.accelerator) == rounding
