"""Judging a checkpoint by its files, on made-up folders."""

import zipfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from trl_grpo_guard.trainer import checkpoints
from trl_grpo_guard.trainer.checkpoints import find_damage, finish_saving


def whole(folder, step=1, shards=0):
    checkpoint = folder / f"checkpoint-{step}"
    (checkpoint / f"global_step{step}" if shards else checkpoint).mkdir(parents=True)
    (checkpoint / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
    save_file({"weight": torch.ones(4)}, checkpoint / "model.safetensors")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        torch.save(torch.ones(4), checkpoint / name)
    for rank in range(shards):
        torch.save(torch.ones(2500), checkpoint / f"global_step{step}/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    finish_saving(checkpoint)
    return checkpoint


def test_checksums_are_bounded_over_all_shards_and_every_shard_is_still_opened(tmp_path, monkeypatch):
    checkpoint, summed, testzip = whole(tmp_path, shards=50), [], zipfile.ZipFile.testzip
    monkeypatch.setattr(checkpoints, "_MOST_CHECKSUMMED", 50_000)
    monkeypatch.setattr(zipfile.ZipFile, "testzip", lambda self: summed.append(Path(self.filename)) or testzip(self))
    assert find_damage(checkpoint, True) is None
    assert 35_000 < sum(path.stat().st_size for path in summed) <= 50_000
    assert checkpoint / "scheduler.pt" in summed

    shard = next(path for path in checkpoint.glob("global_step1/*") if path not in summed)
    shard.write_bytes(bytes(shard.stat().st_size))
    summed.clear()
    assert shard.name in find_damage(checkpoint, True)
    assert summed == []
