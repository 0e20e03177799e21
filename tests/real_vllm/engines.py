"""Starts real engines, and points TRL at them."""

import functools
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import requests
import vllm
from safetensors.torch import save_file
from trl.generation import vllm_generation

from tests.support.tiny import model_folder

from . import worker

LENGTH = 256


def small_model(architecture="qwen2"):
    """32 is the smallest head that vLLM's CPU attention takes."""
    return model_folder(architecture, hidden_size=64, head_dim=32, initializer_range=0.15, max_position_embeddings=1024)


def colocate(monkeypatch, dtype):
    """An engine is slow to start, so trainers share one. TRL loads their weights into it before they sample."""

    def build(model, logprobs_mode, **_):
        return _engine(model, logprobs_mode, dtype)

    monkeypatch.setattr(vllm_generation, "LLM", build)
    return {"use_vllm": True, "vllm_mode": "colocate"}


@functools.cache
def _engine(model, logprobs_mode, dtype):
    return vllm.LLM(
        model,
        logprobs_mode=logprobs_mode,
        dtype=dtype,
        distributed_executor_backend="external_launcher",
        enforce_eager=True,
        max_model_len=LENGTH,
        seed=0,
    )


@contextmanager
def serving(folder, logprobs_mode):
    """The address of a `vllm serve`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", small_model(), "--enforce-eager"]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", f"--max-model-len={LENGTH}"]
    command += [f"--logprobs-mode={logprobs_mode}", f"--worker-extension-cls={worker.__name__}.WeightsFromFile"]
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[2])])
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": paths}
    for of_a_colocated_engine in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"):
        environment.pop(of_a_colocated_engine, None)
    log, address = folder / "server.log", f"http://127.0.0.1:{port}"
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 600
            while not _is_up(address):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(1)
            yield address
        finally:
            server.terminate()


def _is_up(address):
    try:
        return requests.get(f"{address}/health", timeout=5).ok
    except requests.RequestException:
        return False


def connect(monkeypatch, address, folder):
    def send(client, metadata, weights):
        save_file({name: weight.clone() for name, weight in weights}, path := str(folder / "weights.safetensors"))
        client._post(f"{address}/collective_rpc", json={"method": "load_weights_from", "args": [path]})

    monkeypatch.setattr(vllm_generation.VLLMClient, "init_communicator", lambda *_, **__: None)
    monkeypatch.setattr(vllm_generation.VLLMClient, "update_named_params", send)
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": address}
