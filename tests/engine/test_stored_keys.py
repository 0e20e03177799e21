"""What earlier formats stored under English phrases comes back under the declared keys."""

from pathlib import Path

import numpy as np
import pytest

from trl_grpo_guard.monitor import keys
from trl_grpo_guard.monitor.monitor import Monitor
from trl_grpo_guard.monitor.records import RunFacts
from trl_grpo_guard.monitor.storage import load_state, to_plain

FIXTURES = Path(__file__).parents[1] / "fixtures"
DECLARED = {value for name, value in vars(keys).items() if name.isupper()}


def loaded(state):
    monitor = Monitor(RunFacts())
    monitor.load_state_dict(state)
    return monitor


@pytest.mark.parametrize(
    "stored", sorted(FIXTURES.rglob("guard_state.json")), ids=lambda path: str(path.parent.relative_to(FIXTURES))
)
def test_every_stored_key_becomes_a_declared_one(stored):
    state = loaded(load_state(stored.parent)["monitor"]).state_dict()
    names = [name for part in ("series", "ranges", "falls", "notes") for name in state["history"][part]]
    kinds = {"".join(name.partition("/")[:2]) for name in names}
    assert kinds and kinds - DECLARED - {"evaluation_set_2"} == set()
    assert to_plain(loaded(state).state_dict()) == to_plain(state)


def test_format_4_keeps_its_windows():
    state = load_state(FIXTURES / "third-release/sliced/checkpoint-16")["monitor"]
    state["doubts"] = {"collapse": [7, True]}
    monitor = loaded(state)
    for old, new in {
        "stop is trained": "stop_is_trained",
        "non-finite": "non_finite",
        "height": "normalized_reward",
        "at odds/pays_all_but_acme": "at_odds/pays_all_but_acme",
        "spread/evaluation set 2": "spread/evaluation_set_2",
    }.items():
        np.testing.assert_array_equal(monitor.history[new].state_dict(), state["history"]["series"][old])
    assert len(monitor.history.names("held_out_slice/")) == 3
    levels = monitor.history.notes["reward_levels"]["1"]
    assert (len(levels["varied"]), levels["usual_range"], levels["tied_range"]) == (64, [0.0, 1.0], [0.0, 1.0])
    assert monitor.state_dict()["last_good_steps"] == {"collapse": (7, True)}
