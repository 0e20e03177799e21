"""`push_to_hub`, with a stand-in for the Hub that copies a folder the moment that its upload is queued."""

import shutil
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from tests.support.tiny import train
from trl_grpo_guard import GuardCallback
from trl_grpo_guard.monitor.checkpoints import why_not_whole

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("options", [{}, {"stock": True, "callbacks": [GuardCallback()]}], ids=["subclass", "callback"])
def test_a_checkpoint_is_whole_before_its_upload_is_queued(tmp_path, monkeypatch, options):
    def upload_folder(folder_path, path_in_repo=None, **_):
        if path_in_repo:
            shutil.copytree(folder_path, tmp_path / "hub" / path_in_repo)
        (job := Future()).set_result(None)
        return job

    hub = SimpleNamespace(create_repo=lambda name, **_: SimpleNamespace(repo_id=name), upload_folder=upload_folder)
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 2}
    train(tmp_path, push_to_hub=True, hub_strategy="all_checkpoints", **saving | options)

    assert [why_not_whole(tmp_path / f"hub/checkpoint-{step}", True) for step in (1, 2)] == [None, None]
    assert contents(tmp_path / "hub/checkpoint-2") == contents(tmp_path / "run/checkpoint-2")
    assert (tmp_path / "hub/checkpoint-1/guard_state.json").is_file()
    for folder in ("run", "hub/checkpoint-2"):
        assert torch.load(tmp_path / folder / "training_args.bin", weights_only=False).save_total_limit == 1
