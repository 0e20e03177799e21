"""What a vLLM worker on a CPU lacks for training. `vllm serve` imports this too."""

import torch
from safetensors.torch import load_file
from vllm.model_executor.layers import utils


def keep_the_weights(layer, remove_weight):
    """The CPU's linear layers repack their weights and drop the originals, so new ones could not be loaded."""
    layer.cpu_linear = torch.nn.functional.linear


utils.dispatch_cpu_unquantized_gemm = keep_the_weights


class WeightsFromFile:
    """TRL sends weights to a server through NCCL alone."""

    def load_weights_from(self, path):
        self.model_runner.model.load_weights(load_file(path).items())
