import pytest

from tests.support import tiny
from tests.support.tiny import train
from trl_grpo_guard import GuardedGRPOTrainer


@pytest.fixture
def subclass(tmp_path, monkeypatch):
    """Trains a subclass that has these methods."""

    def run(methods, **options):
        monkeypatch.setattr(tiny, "GuardedGRPOTrainer", type("Own", (GuardedGRPOTrainer,), methods))
        return train(tmp_path, **options)

    return run
