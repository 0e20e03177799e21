"""TRL 1.15 scores tokens only with a kernel for GPUs. `make test-oldest` puts this in the place of `trl.kernels`."""

from torch.nn.functional import linear

selective_log_softmax_and_entropy = None  # TRL takes its own fallback for that one on a CPU.


class ChunkedLogProbFunction:
    @staticmethod
    def apply(hidden, weight, bias, targets, temperature, chunk_size, softcap, scale, outputs):
        logits = linear(hidden, weight, bias).float() * scale
        if softcap is not None:
            logits = softcap * (logits / softcap).tanh()
        logps = (logits / temperature).log_softmax(dim=1)
        entropy = -(logps.exp() * logps).sum(dim=1) if "entropy" in outputs else None
        return logps.gather(1, targets[:, None])[:, 0], entropy, None, None, None
