"""Teaching from solutions on SmolLM2, beside stock GRPO and SFT followed by GRPO."""
