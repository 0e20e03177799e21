"""The core cases on a GPU, for `make test-gpu`."""

import pytest
import torch

from tests.support.core_cases import CORE_CASES, LONGER_CASES, assert_found
from tests.support.tiny import make_trainer, problems, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
CASES = CORE_CASES | LONGER_CASES


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_core_case(tmp_path, name, bf16):
    build, expected = CASES[name]
    trainer = build(tmp_path, use_cpu=False, bf16=bf16)
    trainer.train()
    assert_found(trainer, expected)
    assert trainer.model.device.type == "cuda"


def test_diagnosing_and_watching_change_nothing(tmp_path):
    options = {"use_cpu": False, "bf16": True, "full_determinism": True, "top_p": 0.9}
    stock = make_trainer(tmp_path / "stock", stock=True, **options)
    stock.train()
    guarded = make_trainer(tmp_path / "guarded", **options)
    assert "ratio.truncated_sampling" in problems(guarded.diagnose())
    guarded.train()
    assert torch.equal(weights(guarded), weights(stock))
