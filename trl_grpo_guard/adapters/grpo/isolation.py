"""Lets the guard use the trainer without leaving a trace."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from trl import GRPOTrainer

_ABSENT = object()


@contextmanager
def swapped(owner: object, **values: Any) -> Iterator[None]:
    """Set attributes on an instance for a while."""
    own = vars(owner)
    before = {name: own.get(name, _ABSENT) for name in values}
    own.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del own[name]
            else:
                own[name] = value


@contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    """No gradients, and every module's mode put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode
            # FSDP2 keeps the root gathered after a forward pass, and would not see the next update of its shards.
            if isinstance(module, FSDPModule):
                module.reshard()


@contextmanager
def off_the_record(trainer: GRPOTrainer, rows: int, environment_pool: dict[Any, list[Any]]) -> Iterator[None]:
    """Generate without touching TRL's logs, its token count or the environments that training uses."""

    def column() -> deque[Any]:
        return deque(maxlen=rows)

    logs = {name: defaultdict(column) if isinstance(old, dict) else column() for name, old in trainer._logs.items()}
    metrics: dict[str, Any] = {mode: defaultdict(list) for mode in trainer._metrics}
    factories: Any = trainer.environment_factories  # TRL has made a dict of it.
    for name in factories or ():
        environment_pool.setdefault(name, [])
    with (
        swapped(trainer, _logs=logs, _metrics=metrics, _environment_pool=environment_pool, environments=None),
        swapped(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
    ):
        yield
