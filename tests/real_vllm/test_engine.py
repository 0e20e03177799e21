"""The guard over a real engine, in the trainer's process and as a server."""

import pytest
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.collapse import SAVING, Accidents
from tests.support.sharing import always_sharing, assert_was_taught, taught_while_sharing
from tests.support.tiny import finding, logged, make_trainer, problems
from tests.support.vllm_cases import (
    BY_TOKEN,
    CUT,
    ON_A_RAW_SERVER,
    PROCESSOR,
    SETTINGS,
    TEMPERATURE,
    UNCORRECTED,
    assert_says,
    never_right,
    sent,
)

from . import engines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with engines.serving(tmp_path_factory.mktemp("server"), "processed_logprobs") as address:
        yield address


@pytest.fixture(scope="module")
def raw_server(tmp_path_factory):
    with engines.serving(tmp_path_factory.mktemp("server"), "raw_logprobs") as address:
        yield address


@pytest.fixture(params=["float32", "bfloat16", "server"])
def build(request, tmp_path, monkeypatch):
    """Makes a trainer. bfloat16 is what TRL gives a float32 model."""
    if request.param == "server":
        engine = engines.connect(monkeypatch, request.getfixturevalue("server"), tmp_path)
    else:
        engine = engines.colocate(monkeypatch, request.param)
    return lambda **options: make_trainer(tmp_path, **{"model": engines.small_model()} | engine | options)


def trained(trainer):
    trainer.train()
    return trainer


def stop_syncing(trainer):
    trainer.vllm_generation.sync_weights()
    trainer.vllm_generation.sync_weights = lambda: None
    return trainer


def sometimes(completion_ids, **kwargs):
    return [float(ids[0] % 7 == 0) for ids in completion_ids]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_quoted_with_its_place(build, name):
    options, expected = SETTINGS[name]
    assert_says(trained(build(**options)), expected)


@pytest.mark.parametrize("name", ON_A_RAW_SERVER)
def test_a_server_on_raw_logprobs_is_told_to_restart(tmp_path, monkeypatch, raw_server, name):
    options, expected = ON_A_RAW_SERVER[name]
    engine = engines.connect(monkeypatch, raw_server, tmp_path)
    assert_says(trained(make_trainer(tmp_path, model=engines.small_model(), **engine | options)), expected)


def test_a_stale_engine_is_named_and_its_fix_applies(build):
    trainer = trained(stop_syncing(build(max_steps=6, **BY_TOKEN)))
    assert_says(trainer, {"ratio.stale_sampler": "vllm_importance_sampling_correction=False"})
    assert not problems(trained(stop_syncing(build(max_steps=6, sampler_correction="token_truncate", **UNCORRECTED))))


def test_routing_refills_beside_tools_a_shadow_set_and_a_diagnosis(build):
    trainer = build(
        group_routing=True,
        refill_rounds=3,
        reward_funcs=sometimes,
        tools=[tiny.look, tiny.give_up],
        train_dataset=tiny.prompts(chat=True),
        shadow_dataset=tiny.prompts(42, chat=True).select(range(32, 42)),
        shadow_steps=2,
        max_completion_length=24,
        max_steps=6,
        **BY_TOKEN,
    )
    before = tiny.weights(trainer)
    assert not {code for code in problems(trainer.diagnose()) if code.startswith(("ratio.", "guard."))}
    assert_says(trained(trainer), {})
    assert max(logged(trainer, "guard/routing/refill_rounds")) > 0 and not tiny.weights(trainer).equal(before)


def test_prefixes_are_shared_and_solutions_are_taught_beside_the_engine(build):
    with always_sharing():
        assert_was_taught(trained(build(**taught_while_sharing(), **BY_TOKEN)))


def test_a_broken_engine_is_named_although_routing_drops_every_group(build):
    trainer = stop_syncing(build(group_routing=True, reward_funcs=never_right, max_steps=4))
    trainer.model.lm_head.weight.data = trainer.model.lm_head.weight.data.roll(1, dims=0)
    assert trained(trainer).verdict.headline.startswith("fix ratio.unexplained first")


def test_the_engine_gets_the_old_weights_after_a_rollback(build):
    trainer = trained(build(callbacks=[Accidents(23)], max_rollbacks=2, **SAVING | BY_TOKEN))
    assert finding(trainer, "guard.rolled_back") and trainer.state.global_step == trainer.args.max_steps
    assert not {code for code in problems(trainer) if code.startswith("ratio.")}
    assert logged(trainer, "reward")[-1] > logged(trainer, "reward")[0] + 0.2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        (sent(temperature=0.9), {TEMPERATURE: "set temperature=0.9 and"}),
        ({"top_p": 0.95}, {CUT: "top_p=0.95"}),
        ({"vllm_structured_outputs_regex": r'\{"answer": "[a-z ]+"\}', "stop_on": ["error"]}, {PROCESSOR: "regex"}),
    ],
)
def test_a_real_model_in_a_bfloat16_engine(tmp_path, monkeypatch, options, expected):
    questions = ["Name a colour.", "What is two plus seven? Explain.", "Tell me a story about a cat.", "Hi!"]
    trainer = make_trainer(
        tmp_path,
        model=SMOL,
        processing_class=AutoTokenizer.from_pretrained(SMOL, padding_side="left"),
        train_dataset=tiny.Dataset.from_list([{"prompt": [{"role": "user", "content": q}]} for q in questions]),
        reward_funcs=lambda completion_ids, **_: [sum(ids) % 10 / 10 for ids in completion_ids],
        **{"per_device_train_batch_size": 8, "max_completion_length": 16, "max_steps": 1, "learning_rate": 1e-6},
        **engines.colocate(monkeypatch, "bfloat16") | options | UNCORRECTED,
    )
    assert_says(trained(trainer), expected)
