"""One rank of the command. It prints its error and its exit code, and does not wait for the first rank."""

import sys
from pathlib import Path

from trl_grpo_guard.cli import messages
from trl_grpo_guard.cli.main import main

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent))
    messages.print_error = print
    print(f"exit code {main(sys.argv[1:])}", flush=True)
