import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

from ..common import Table
from . import cases
from .diagnosis import diagnosis_cost, snapshot_cost
from .growth import ledger, long_run
from .step_time import peak_memory, step_time


def help_time() -> str:
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("grpo-guard"), "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    return f"{median(seconds):.2f} s"


def stalls() -> str:
    cases.tiniest()  # Built here, so that the ranks do not race for it.
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=2",
    ]
    output = subprocess.run([*launch, "-m", "benchmarks.speed.stalls"], check=True, stdout=subprocess.PIPE, text=True)
    counts = json.loads(output.stdout.splitlines()[-1])
    return "; ".join(f"{name}: {count['reads']:g} and {count['collectives']:g}" for name, count in counts.items())


half_dead = partial(step_time, partial(cases.small, half_dead=True), 5, 4, group_routing=True, refill_rounds=0)
ROWS = {
    "smol-time": ("Watching, SmolLM2-135M with LoRA: step time", partial(step_time, cases.smol_lora, 3, 2)),
    "smol-memory": ("The same: peak memory", partial(peak_memory, cases.smol_lora, 2)),
    "small-time": ("Watching, 4M parameters: step time", partial(step_time, cases.small, 5, 4)),
    "wide-memory": (
        "Watching, 150k vocabulary, 512 new tokens: peak memory",
        partial(peak_memory, cases.wide_vocabulary, 1),
    ),
    "diagnosis": ("A diagnosis, with a bf16 sampler outside SmolLM2-135M", diagnosis_cost),
    "snapshot": ("A snapshot of 256 rollouts of 16k tokens", snapshot_cost),
    "half-dead": ("Routing, half the groups dead, `refill_rounds=0`: step time", half_dead),
    "ledger-100k": ("A ledger of 100k tasks", partial(ledger, 100_000)),
    "ledger-1m": ("A ledger of 1M tasks", partial(ledger, 1_000_000)),
    "long-run": ("5,000 steps against 500", long_run),
    "help": ("`grpo-guard --help`", help_time),
    "stalls": ("Host reads and collectives a step, on two ranks", stalls),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ROWS):
        sys.exit(f"No row is called {', '.join(unknown)}. The rows are {', '.join(ROWS)}.")
    table = Table("speed", "Case", "Measured", adds=True)
    for name in sys.argv[1:] or ROWS:
        case, measure = ROWS[name]
        table.add(case, measure())
