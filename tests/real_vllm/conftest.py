"""A real vLLM on a CPU, for `make test-vllm`. Everything stays on the loopback interface."""

import os
import tempfile

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",  # Otherwise vLLM finds its own address by way of an outside one.
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_CACHE_ROOT=os.path.join(tempfile.gettempdir(), "trl-grpo-guard-vllm"),
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    TORCH_COMPILE_DISABLE="1",
)
