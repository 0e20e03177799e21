import pytest
from transformers import AutoTokenizer

from benchmarks.routing.tool_desk import CachingTokenizer
from trl_grpo_guard import hint_stages
from trl_grpo_guard.demo.desk import (
    Desk,
    build_dataset,
    build_tokenizer,
    handed_off,
    procedure,
    ticket_stages,
)

PARTIAL = {
    "kind": "partial",
    "order": "order=101",
    "parcel": "parcel=702",
    "items": ["item=mug", "item=rug"],
    "in_stock": [False, True],
    "arrives": "today",
    "calls_needed": 6,
}


@pytest.fixture(scope="module")
def tickets():
    return build_dataset()


def opened(ticket, desk_class=Desk, **overrides):
    desk = desk_class()
    desk.reset(**{**ticket, **overrides})
    return desk


def test_replies_lead_through_a_partial_shipment():
    desk = opened(PARTIAL)
    assert desk.open_claim("101") == "parcel=702"
    assert desk.track_parcel("702") == "item=mug"
    assert desk.check_stock("mug") == "sold_out"
    assert desk.refund("mug") == "item=rug"
    assert desk.check_stock("rug") == "in_stock"
    assert desk.get_reward() == 0.09
    assert desk.reship("rug") == "reshipped"
    assert desk.get_reward() == 0.96


def test_a_wrong_argument_fails_the_ticket_for_good():
    desk = opened(PARTIAL, kind="cancel", calls_needed=1)
    assert [desk.cancel_order("102"), desk.cancel_order("101")] == ["refused", "refused"]
    assert desk.get_reward() == 0.09


def test_a_hand_off_pays_a_little_more_than_failing_and_does_not_outlast_the_ticket():
    desk = opened(PARTIAL)
    desk.hand_off()
    assert (desk.get_reward(), handed_off([desk])) == (0.12, [1.0])
    desk.reset(**PARTIAL)
    assert (desk.get_reward(), handed_off([desk])) == (0.09, [0.0])


def test_a_stage_needs_only_the_first_calls():
    stages = ticket_stages(PARTIAL)
    assert [stage["calls_needed"] for stage in stages] == [1, 2, 3, 4, 5]
    desk = opened(PARTIAL, **stages[1])
    assert [desk.open_claim("101"), desk.track_parcel("702")] == ["parcel=702", "enough"]
    assert desk.get_reward() == 0.96


class DeskWithAddressTool(Desk):
    def change_address(self, parcel):
        return self._answer("change_address", f"parcel={parcel}")


def test_only_the_address_kind_needs_the_extra_tool(tickets):
    for ticket in tickets["test"].select(range(60)):
        desk = opened(ticket, DeskWithAddressTool)
        for step in procedure(ticket):
            getattr(desk, step.tool)(**dict([step.argument.split("=")]))
        assert desk.get_reward() == 0.96
        assert all(hasattr(Desk, tool) for tool in ticket["solution"].split()) == (ticket["kind"] != "address")


def test_an_unknown_kind_is_named():
    with pytest.raises(ValueError, match="not 'repair'"):
        opened(PARTIAL, kind="repair")


def test_no_test_ticket_is_trained_on(tickets):
    train, test = (set(zip(part["kind"], part["order"], strict=True)) for part in tickets.values())
    assert test and not train & test


def test_hints_are_in_the_vocabulary(tickets):
    tokenizer = build_tokenizer()
    hinted = hint_stages("solution")(tickets["train"][4])[0]["prompt"]
    text = tokenizer.decode(tokenizer.apply_chat_template(hinted, return_dict=False))
    assert "open_claim" in text and tokenizer.unk_token not in text


def test_the_caching_tokenizer_agrees_with_a_plain_one(tmp_path):
    build_tokenizer().save_pretrained(tmp_path)
    plain, caching = AutoTokenizer.from_pretrained(tmp_path), CachingTokenizer.from_pretrained(tmp_path)
    request = [{"role": "user", "content": "broken order=117"}]
    prompt = plain.apply_chat_template(request, tools=[Desk().refund], add_generation_prompt=True, return_dict=False)
    turn = plain.encode("refund item=mug <end>")
    expected = plain.parse_response(turn, prefix=prompt)
    assert expected["tool_calls"][0]["function"] == {"name": "refund", "arguments": {"item": "mug"}}
    for _ in range(2):
        ids = caching.apply_chat_template(request, add_generation_prompt=True, return_dict=False)
        parsed = caching.parse_response(turn, prefix=prompt)
        assert (ids, parsed) == (prompt, expected)
        ids.clear()
        parsed["tool_calls"].clear()
