"""Shared prefixes with a GPU's own attention kernels."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.sharing import traced, what_was_saved, worst_error
from tests.support.tiny import model_folder, problems

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
FAST_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def scripted(texts, trainer):
    """Rounding could make two runs sample differently."""
    completions = torch.randint(9, 19, (len(texts), 8), generator=torch.Generator().manual_seed(0)).tolist()
    return {"prompt_ids": trainer.processing_class(texts)["input_ids"], "completion_ids": completions, "logprobs": None}


def options_for(attention, bf16, window=None):
    if "flash" in attention:
        pytest.importorskip("flash_attn")
    model = model_folder("mistral", num_key_value_heads=1, head_dim=64, sliding_window=window)
    return {"model": model, "model_init_kwargs": {"attn_implementation": attention}, "use_cpu": False, "bf16": bf16}


KERNELS = pytest.mark.parametrize(("attention", "bf16"), [("sdpa", False), ("sdpa", True), ("flash_attention_2", True)])


@KERNELS
@pytest.mark.parametrize("window", [None, 5])
def test_the_gradient_is_stocks_with_no_slow_kernel(tmp_path, attention, bf16, window):
    options = options_for(attention, bf16, window) | {"rollout_func": scripted, "max_steps": 1}
    stock = traced(tmp_path / "stock", stock=True, **options)

    with sdpa_kernel(FAST_KERNELS):
        ours = traced(tmp_path / "ours", **options)
    assert worst_error(ours, stock) < (0.05 if bf16 else 1e-4)
    assert what_was_saved(ours).startswith("Shared prefixes")


@KERNELS
def test_a_shared_prefill_leaves_no_gap(tmp_path, attention, bf16):
    ours = traced(tmp_path, **options_for(attention, bf16))
    assert what_was_saved(ours).startswith("Shared prefixes") and not problems(ours)


@KERNELS
def test_a_shared_layer_never_waits_for_the_device(tmp_path, attention, bf16):
    checked = []

    def strictly(module, args, kwargs):
        if "prefix_tree" in kwargs:
            checked.append(module)
            torch.cuda.set_sync_debug_mode("error")

    def watch_the_second_layer(trainer):
        layer = trainer.model.model.layers[1]
        layer.register_forward_pre_hook(strictly, with_kwargs=True)
        layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)

    ours = traced(tmp_path, watch_the_second_layer, **options_for(attention, bf16))
    assert checked and what_was_saved(ours).startswith("Shared prefixes")
