import copy
import os
import pickle
import zipfile
from argparse import Namespace

import pytest

from tests.reporting.stored_runs import make_metrics, store_run, store_settings, store_stock_run
from tests.reporting.test_report import Page
from tests.support.tiny import make_trainer, model_folder, train
from trl_grpo_guard.runs.folders import read_settings


def guarded(folder, **settings):
    return store_settings(store_run(folder, metrics=make_metrics()), **settings)


def store_pickle(folder, content):
    with zipfile.ZipFile(folder / "training_args.bin", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("training_args/data.pkl", content)


def test_a_guarded_run_is_compared_with_a_stock_checkpoint(tmp_path):
    train(tmp_path, stock=True, max_steps=1, save_strategy="steps", save_steps=1, hub_token="hf_secret")
    options = {"learning_rate": 0.01, "lr_scheduler_type": "cosine", "path_steps": 7, "run_name": "mine"}
    config = make_trainer(tmp_path / "elsewhere", max_steps=1, save_strategy="steps", save_steps=1, **options).args
    page = Page(guarded(tmp_path / "ours", **config.to_dict()), tmp_path / "run")
    assert page.section("ship").endswith(
        "Setting ours run learning_rate 0.01 0.001 lr_scheduler_type cosine constant path_steps 7 not set"
    )
    assert "hf_secret" not in page.source


def test_tokens_are_left_out_at_any_depth(tmp_path):
    ours = guarded(tmp_path / "a", hub_token="secret 1", model_init_kwargs={"token": "secret 2", "revision": "v2"})
    page = Page(ours, guarded(tmp_path / "b", hub_token="secret 3", model_init_kwargs=None, only_here=1))
    assert page.section("ship").endswith('Setting a b model_init_kwargs {"revision": "v2"} None')


def test_equal_or_missing_settings_get_a_line(tmp_path):
    ours = guarded(tmp_path / "a", seed=1, output_dir="a")
    assert "The stored settings are the same" in Page(ours, guarded(tmp_path / "b", seed=1, output_dir="b")).text
    assert "No settings were found for stock" in Page(ours, store_stock_run(tmp_path / "stock", [0.5])).text


def test_nothing_in_a_pickle_is_called(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"), 0o700)

    endless = []
    endless += [endless, endless]
    store_pickle(tmp_path, pickle.dumps(Namespace(seed=3, call=MakesAFolder(), endless=endless), protocol=2))
    assert read_settings(tmp_path, []) == {"seed": 3}
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("content", [b"", pickle.dumps([1])], ids=["empty", "no settings"])
def test_an_unreadable_pickle_is_named(tmp_path, content):
    store_pickle(tmp_path, content)
    damaged = []
    assert read_settings(tmp_path, damaged) == {}
    assert damaged == ["training_args.bin"]


def test_no_secret_is_stored(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1, hub_token="s3cret", vllm_server_base_url="http://me:s3cret@host/v1")
    given = {
        "token": "s3cret",
        "revision": "v2",
        "max_new_tokens": 5,
        "proxies": {"https": "https://me:s3cret@proxy:1/a?sig=s3cret"},
        "deeper": [{"HF_TOKEN": "s3cret", "apiKey": "s3cret", "headers": {"Authorization": "s3cret"}}],
        "storage_options": {"key": "s3cret", "secret": "s3cret", "password": "s3cret"},
        "client": Namespace(token="s3cret"),
    }
    trainer.args.model_init_kwargs = copy.deepcopy(given)
    trainer.train()
    assert not [path for path in (tmp_path / "run/guard").rglob("*.json*") if "s3cret" in path.read_text()]
    stored = read_settings(tmp_path / "run", [])
    assert stored["model_name_or_path"] == model_folder()
    assert stored["vllm_server_base_url"] == "http://host/v1" and stored["learning_rate"] == 1e-3
    assert {"revision": "v2", "max_new_tokens": 5}.items() <= stored["model_init_kwargs"].items()
    assert trainer.args.model_init_kwargs == given
