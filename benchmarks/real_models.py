"""The doctor on two real models, which it downloads: `python -m benchmarks.real_models`."""

from typing import Any

from datasets import Dataset

from .common import Table, build

QUESTIONS = [
    "What is 12 + 30?",
    "A baker sells 14 loaves in the morning and twice as many in the afternoon. How many loaves is that in all?",
    "Name a prime above 20.",
    "If a train covers 180 km in 2 hours, how far does it go in 5 hours at the same speed?",
]
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BF16 = {"model_init_kwargs": {"dtype": "bfloat16"}, "bf16": True}
CASES: dict[str, dict[str, Any]] = {
    "distilgpt2, TRL's defaults": {"model": GPT2},
    "with `score_with_positions`": {"model": GPT2, "score_with_positions": True},
    "with `disable_all_dropout`": {"model": GPT2, "disable_all_dropout": True},
    "with both": {"model": GPT2, "score_with_positions": True, "disable_all_dropout": True},
    "SmolLM2-135M-Instruct, fp32": {"model": SMOL, "beta": 0.04},
    "SmolLM2-135M-Instruct, bf16": {"model": SMOL, "beta": 0.04, **BF16},
    "the same, sampled at temperature 0.9": {"model": SMOL, "generation_kwargs": {"temperature": 0.9}, **BF16},
}


def variety(completions: list[Any], **_: Any) -> list[float]:
    return [len(set(str(completion))) / 50 for completion in completions]


if __name__ == "__main__":
    table = Table("real-models", "Model", "Gap", "Findings, with their share of the gap")
    for name, options in CASES.items():
        gaps: list[float] = []
        prompts = QUESTIONS if options["model"] == GPT2 else [[{"role": "user", "content": q}] for q in QUESTIONS]
        findings = build(
            **options,
            reward_funcs=variety,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            checks=lambda record: gaps.append(record.metrics["ratio/sampler_gap"]),  # noqa: B023
            per_device_train_batch_size=16,
            num_generations=4,
            max_completion_length=24,
        ).diagnose()
        findings = [found for found in findings if found.code.startswith("ratio.")]
        named = [f"`{f.code}` ({f.evidence['share']:.0%})" if f.is_problem else f"`{f.code}` (info)" for f in findings]
        table.add(name, f"{gaps[0]:.2g}", ", ".join(named) or "none")
