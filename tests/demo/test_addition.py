import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.routing.tasks import chances_of_sums
from trl_grpo_guard.demo import addition


def test_rows_are_distinct_right_and_classed_by_their_carries():
    rows = [row for part in addition.build_dataset().values() for row in part.to_list()]
    assert len({row["prompt"] for row in rows}) == len(rows) == 18_900
    for row in rows:
        first, second = row["prompt"].removesuffix("=").split("+")
        assert int(row["solution"]) == int(first) + int(second)
        carries = (sum(map(int, first + second)) - sum(map(int, row["solution"]))) // 9
        assert row["difficulty"] == addition.DIFFICULTIES[carries]


def test_only_the_exact_sum_is_rewarded():
    assert addition.correct_sum(["0579", "0578", "05790", ""], solution=["0579"] * 4) == [1.0, 0.0, 0.0, 0.0]


def test_the_computed_chance_of_success_is_that_of_sampling(tmp_path, monkeypatch):
    monkeypatch.setattr(addition, "WARM_START_STEPS", 30)
    monkeypatch.setattr(addition, "WARM_START_BATCH", 8)
    folder = addition.build_model(str(tmp_path))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    prompts = tokenizer(["123+456="] * 64, return_tensors="pt")
    sampled = model.generate(
        **prompts, do_sample=True, top_k=0, max_new_tokens=5, return_dict_in_generate=True, output_scores=True
    )
    chances = model.compute_transition_scores(sampled.sequences, sampled.scores, normalize_logits=True).sum(dim=1).exp()
    texts = tokenizer.batch_decode(sampled.sequences[:, 8:])
    # Only four digits and then the end can be a row's solution.
    chance_of = {
        text[:4]: chance
        for text, chance in zip(texts, chances.tolist(), strict=True)
        if re.fullmatch(r"\d{4}<end>", text)
    }
    computed = chances_of_sums(model, tokenizer, [{"prompt": "123+456=", "solution": digits} for digits in chance_of])
    assert chance_of and computed.tolist() == pytest.approx(list(chance_of.values()), rel=1e-3)
