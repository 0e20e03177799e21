import gc
import os
from unittest import mock

import pytest

# Set before the libraries are imported, and inherited by the processes that tests start.
os.environ.update(
    TRL_GRPO_GUARD_STRICT="1",
    TRL_EXPERIMENTAL_SILENCE="1",
    WANDB_MODE="offline",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    HF_DEACTIVATE_ASYNC_LOAD="1",  # A pool of threads takes longer to start than a tiny model takes to load.
)
gc.set_threshold(50_000)  # Collecting at the default of 700 objects takes a twentieth of a tiny run.


@pytest.fixture(scope="module", autouse=True)
def _short_garbage_collections():
    """Each start of training collects garbage, and would walk all that pytest and earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _settings_of_the_file(request):
    """With `pytestmark = pytest.mark.tiny(...)`, the file's tiny trainers get these settings unless given others.

    They are fields of the config, or `num_hidden_layers`. A file that is not about the model's passes can so leave out
    the trials of `share_prefixes`, and one that reads no completion can make them short.
    """
    marker = request.node.get_closest_marker("tiny")
    if marker is None:
        yield
        return
    with mock.patch.dict("tests.support.tiny.SETTINGS_OF_THE_FILE", marker.kwargs):
        yield


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="train the replayed runs, and store them in tests/recorded")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    # A file stays on one worker, so that its fixtures are built once. Files that need the browser or the fork server
    # name it as their group, so that only one worker starts it.
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    if config.getoption("record"):
        items[:] = [item for item in items if "replay" in item.fixturenames]


@pytest.fixture
def replay(request, tmp_path):
    """`replay(name, make_options)` gives the findings and the verdict of a recorded run: see `support/recording.py`."""
    from tests.support import recording

    def replay(name, make_options, measure_truth=None):
        if request.config.getoption("record"):
            from transformers import set_seed

            from tests.support.tiny import run

            set_seed(0)
            recording.record(name, lambda: run(tmp_path, make_options()), measure_truth)
        return recording.replay(name)

    return replay
