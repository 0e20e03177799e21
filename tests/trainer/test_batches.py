import pytest
import torch

from trl_grpo_guard.routing.batches import concatenate
from trl_grpo_guard.trainer.compat import installed_trl
from trl_grpo_guard.trainer.scoring import select


def batch(prompts, completions, **extra):
    prompts, completions = torch.tensor(prompts), torch.tensor(completions)
    masks = {"prompt_mask": (prompts > 0).long(), "completion_mask": (completions > 0).long()}
    return {"prompt_ids": prompts, "completion_ids": completions, "num_items_in_batch": torch.tensor(3)} | masks | extra


@pytest.mark.skipif(installed_trl() >= (1, 21), reason="later batches hold each row's images")
def test_rows_keep_their_images_and_token_types_across_rounds():
    images = {"pixel_values": torch.arange(6.0)[:, None], "image_grid_thw": torch.tensor([[1, 1, 2], [1, 2, 2]])}
    types = torch.tensor([[1, 0, 0], [0, 1, 0]])
    with_images = batch([[5, 6], [0, 7]], [[8], [9]], num_images=[1, 1], mm_token_type_ids=types, **images)
    text_only = batch([[1, 2, 3]], [[4, 4]])

    chosen = select(concatenate([with_images, text_only], pad_id=0), [2, 1])

    assert chosen["prompt_ids"].tolist() == [[1, 2, 3], [0, 0, 7]]
    assert chosen["completion_mask"].tolist() == [[1, 1], [1, 0]]
    assert chosen["mm_token_type_ids"].tolist() == [[0, 0, 0, 0, 0], [0, 0, 1, 0, 0]]
    assert (chosen["num_images"], chosen["image_grid_thw"].tolist()) == ([0, 1], [[1, 2, 2]])
    assert chosen["pixel_values"].flatten().tolist() == [2, 3, 4, 5]
    assert "num_items_in_batch" not in chosen
