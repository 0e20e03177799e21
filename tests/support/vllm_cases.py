"""Settings of vLLM and what the guard must say of them. They run on a stand-in in CI, and on the real engine."""

from .tiny import WORDS, finding, problems

CUT, PROCESSOR, TEMPERATURE = "ratio.truncated_sampling", "ratio.logits_processor", "ratio.temperature"
UNCORRECTED = {"vllm_importance_sampling_correction": False}
BY_TOKEN = {"vllm_importance_sampling_mode": "token_truncate"}
A, B = WORDS.index("a"), WORDS.index("b")


def sent(**settings):
    return {"generation_kwargs": settings} | BY_TOKEN


def quoted(setting, source="generation_kwargs"):
    return f"{setting} (from {source})"


# The trainer's options, and by code the words that its finding must hold.
SETTINGS = {
    "defaults": ({}, {}),
    "one temperature": ({"temperature": 0.7}, {}),
    "another temperature": (
        sent(temperature=0.9),
        {TEMPERATURE: "set temperature=0.9 and remove it from generation_kwargs"},
    ),
    "top_p": ({"top_p": 0.95} | UNCORRECTED, {CUT: quoted("top_p=0.95", "the training arguments")}),
    "top_k": (sent(top_k=5), {CUT: quoted("top_k=5")}),
    "min_p": ({"min_p": 0.1, "temperature": 0.8} | UNCORRECTED, {CUT: "min_p=0.1"}),
    "repetition_penalty": ({"repetition_penalty": 1.3} | UNCORRECTED, {PROCESSOR: "repetition_penalty=1.3"}),
    "presence_penalty": (sent(presence_penalty=1.0), {PROCESSOR: quoted("presence_penalty=1.0")}),
    "frequency_penalty": (sent(frequency_penalty=0.5), {PROCESSOR: quoted("frequency_penalty=0.5")}),
    "min_tokens": (sent(min_tokens=4), {PROCESSOR: quoted("min_tokens=4")}),
    "logit_bias": (sent(logit_bias={A: 2.0}), {PROCESSOR: quoted(f"logit_bias={{{A}: 2.0}}")}),
    "allowed_token_ids": (sent(allowed_token_ids=[1, A, B, B + 1, B + 2]), {PROCESSOR: "allowed_token_ids="}),
    "a regex": (
        {"vllm_structured_outputs_regex": "[a-e ]+"} | UNCORRECTED,
        {PROCESSOR: quoted("vllm_structured_outputs_regex='[a-e ]+'", "the training arguments")},
    ),
    "three at once": (
        sent(temperature=0.6, top_p=0.8, presence_penalty=1.5),
        {TEMPERATURE: "temperature=0.6", CUT: quoted("top_p=0.8"), PROCESSOR: quoted("presence_penalty=1.5")},
    ),
}
RESTART = "restart the vLLM server with --logprobs-mode processed_logprobs"
ON_A_RAW_SERVER = {
    "defaults": ({}, {}),
    "temperature": ({"temperature": 0.7} | BY_TOKEN, {TEMPERATURE: f"{RESTART}."}),
    "top_p": ({"top_p": 0.8, "top_k": 512} | BY_TOKEN, {CUT: RESTART}),
    "a penalty and a temperature": (
        sent(presence_penalty=1.0, temperature=0.5),
        {PROCESSOR: RESTART, TEMPERATURE: RESTART},
    ),
}


def assert_says(trainer, expected):
    said = "\n".join(map(str, trainer.findings))
    assert problems(trainer) == set(expected), said
    for code, words in expected.items():
        assert words in str(finding(trainer, code)), said
    sampler = next(link for link in trainer.verdict.links if link.name == "sampler")
    assert sampler.status == ("warning" if expected else "ok"), sampler


def never_right(completions, **kwargs):
    return [0.0] * len(completions)
