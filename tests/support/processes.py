"""Runs a module in new processes, forked from a server that has done the seconds of importing."""

import contextlib
import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

from torch.distributed import TCPStore
from torch.serialization import register_package

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.conftest", "tests.support.tiny", "transformers.models.llama.modeling_llama"])


def _start(target, *arguments):
    # The server looks for `tests` in the folder that it starts in, and says nothing if it is not there.
    with contextlib.chdir(Path(__file__).parents[2]):
        forkserver.ensure_running()
    process = _CONTEXT.Process(target=target, args=arguments)
    process.start()
    return process


def _run_into_files(module, arguments, environment, folder):
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    _run(module, arguments, environment)


def _run_on_a_terminal(module, arguments, environment, terminal):
    os.login_tty(os.open(terminal, os.O_RDWR))
    _run(module, arguments, environment)


def _run(module, arguments, environment):
    assert "tests.support.tiny" in sys.modules, "The server has not done the importing."
    os.environ.clear()
    os.environ.update(environment)
    if hasattr(os, "SCHED_BATCH"):
        # Where cores are short, gloo's thread would preempt the rank that woke it, and spin on the lock that it holds.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sys.argv = [module, *arguments]
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__")


def launch(module, *arguments, ranks=1, **environment):
    """Return what it printed. Several ranks get the variables that torchrun would give them."""
    # It outlives every rank, as torchrun's does.
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    group["TORCHELASTIC_RESTART_COUNT"] = 0
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        for rank in range(ranks):
            own = group | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            variables = {name: str(value) for name, value in (environment | (own if ranks > 1 else {})).items()}
            processes.append(_start(_run_into_files, module, list(map(str, arguments)), os.environ | variables, folder))
        running = processes
        while running and not any(each.exitcode for each in processes):
            if not wait([each.sentinel for each in running], timeout=600):
                break
            running = [each for each in running if each.is_alive()]
        for process in running:
            process.kill()
        assert [each.exitcode for each in processes] == [0] * ranks, Path(folder, "err").read_text()[-5000:]
        return Path(folder, "out").read_text()


def start_on_a_terminal(module, *arguments, terminal, environment):
    """Return the running process, whose own terminal and three streams are the file `terminal`."""
    return _start(_run_on_a_terminal, module, list(map(str, arguments)), environment, terminal)


def load_onto_numbered_cpus():
    """On several CPU ranks, the oldest transformers loads an optimizer onto "cpu:0", which torch does not know."""
    register_package(11, lambda _: None, lambda data, place: data if place == "cpu:0" else None)


def forget(*packages):
    """Have these imported anew."""
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
