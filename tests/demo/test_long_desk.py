from trl_grpo_guard.demo.long_desk import (
    MAX_COMPLETION_LENGTH,
    build_dataset,
    handed_off,
    settled,
    ticket_stages,
    with_stage_rows,
)

CANCEL = "find_order cancel_order refund"


def test_a_whole_ticket_takes_exactly_its_calls_and_a_stage_only_the_first():
    completions = [
        CANCEL,
        f"{CANCEL} notify",
        "find_order cancel_order",
        "find_order cancel_order hand_off",
        "hand_off",
    ]
    assert settled(completions, [CANCEL] * 5, [3] * 5) == [0.96, 0.09, 0.09, 0.12, 0.12]
    assert settled(completions, [CANCEL] * 5, [2] * 5) == [0.96, 0.96, 0.96, 0.96, 0.12]
    assert handed_off(completions) == [0, 0, 0, 1, 1]
    assert ticket_stages({"solution": CANCEL}) == [{"calls_needed": 1}, {"calls_needed": 2}]


def test_every_ticket_fits_and_no_test_prompt_is_trained_on():
    train, test = build_dataset().values()
    assert not set(train["prompt"]) & set(test["prompt"])
    assert max(train["calls_needed"]) == MAX_COMPLETION_LENGTH - 1
    assert list(with_stage_rows(train.select(range(2)))["calls_needed"]) == [1, 2, 3, 1, 2, 3, 4, 5]
