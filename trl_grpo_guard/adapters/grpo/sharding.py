"""Under DeepSpeed and FSDP the model is placed and sharded only as training starts. A diagnosis comes before that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import is_peft_model
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, register_fsdp_forward_method
from transformers.integrations.fsdp import update_fsdp_plugin_peft
from trl.models.utils import prepare_deepspeed

from .isolation import in_mode, swapped
from .tapped import TappedTrainer


@contextmanager
def ready_to_run(trainer: TappedTrainer) -> Iterator[None]:
    """The policy can take forward passes in here, and `train()` still works afterwards."""
    if trainer.is_fsdp_enabled and not isinstance(trainer.model, FSDPModule | FullyShardedDataParallel):
        _shard(trainer)
    if not trainer.is_deepspeed_enabled or trainer.deepspeed is not None:
        yield
        return
    # The engine that TRL gives a reference model. It has no optimizer, so training must build its own.
    with in_mode(trainer.model, training=False):
        engine: Any = prepare_deepspeed(trainer.model, trainer.accelerator)
    try:
        with swapped(trainer, model_wrapped=engine):
            yield
    finally:
        engine.destroy()


def _shard(trainer: TappedTrainer) -> None:
    """For good, as `evaluate()` does before training. `train()` then finds the model prepared."""
    accelerator = trainer.accelerator
    if accelerator.is_fsdp2:
        # An optimizer that was passed in must follow its parameters into the shards.
        if trainer.optimizer is None:
            model = accelerator.prepare(trainer.model)
        else:
            model, trainer.optimizer = accelerator.prepare(trainer.model, trainer.optimizer)
    else:
        if is_peft_model(trainer.model):
            update_fsdp_plugin_peft(trainer.model, accelerator)
        model = accelerator.prepare(trainer.model)
    trainer.model = trainer.model_wrapped = model
    register_fsdp_forward_method(model, "generate")
