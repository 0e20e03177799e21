"""How the demo and the benchmarks train on the desk."""

from typing import Any

from .environment import MAX_CALLS
from .language import MAX_COMPLETION_LENGTH

ROLLOUTS: dict[str, Any] = {"max_completion_length": MAX_COMPLETION_LENGTH, "max_tool_calling_iterations": MAX_CALLS}
ROUTING: dict[str, Any] = {"group_routing": True, "task_column": "kind", "hint_column": "solution"}
