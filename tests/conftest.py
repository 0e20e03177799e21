import os

# Set before the libraries are imported, and inherited by the processes that tests start.
os.environ.update(
    TRL_GRPO_GUARD_STRICT="1",
    TRL_EXPERIMENTAL_SILENCE="1",
    WANDB_MODE="offline",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
)
