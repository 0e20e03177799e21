"""Functions that the addition recipes name. A module that lies beside a recipe can be imported by its name."""

import torch
from transformers import AutoModelForCausalLM


def right_digits(completions, solution, **kwargs):
    """Step rewards: each digit is a token and a step, and earns 1 when it is the solution's."""
    return [
        [(index, float(given == right)) for index, (given, right) in enumerate(zip(text, digits, strict=False))]
        for text, digits in zip(completions, solution, strict=True)
    ]


def closeness(completions, solution, **kwargs):
    """A lenient verifier with no lower bound: 1, less a tenth for each unit that the answer is off."""
    return [
        1 - abs(int(text) - int(right)) / 10 if text.isdecimal() else 0.0
        for text, right in zip(completions, solution, strict=True)
    ]


def wrong_length(completions, solution, **kwargs):
    """A rule: the answer has as many digits as the solution."""
    return [float(len(text) != len(right)) for text, right in zip(completions, solution, strict=True)]


class LaggingSampler:
    """A `rollout_func` that gets the policy's weights only every `sync_steps`, as a remote sampler may."""

    def __init__(self, sync_steps: int):
        self.sync_steps = sync_steps
        self.model = None

    @torch.no_grad()
    def __call__(self, prompts, trainer):
        if self.model is None or trainer.state.global_step % self.sync_steps == 0:
            # A deep copy would not lag: TRL ties the model's forward method to the live weights.
            policy = trainer.accelerator.unwrap_model(trainer.model)
            self.model = self.model or AutoModelForCausalLM.from_config(policy.config).to(policy.device).eval()
            self.model.load_state_dict(policy.state_dict())
        tokenizer = trainer.processing_class
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(self.model.device)
        output = self.model.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            temperature=trainer.args.temperature,
            max_new_tokens=trainer.args.max_completion_length,
            use_cache=True,
            output_scores=True,
            return_dict_in_generate=True,
        )
        sampled = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
        logprobs = self.model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True).tolist()
        end = tokenizer.eos_token_id
        lengths = [ids.index(end) + 1 if end in ids else len(ids) for ids in sampled]
        return {
            "prompt_ids": tokenizer(prompts)["input_ids"],
            "completion_ids": [ids[:length] for ids, length in zip(sampled, lengths, strict=True)],
            "logprobs": [row[:length] for row, length in zip(logprobs, lengths, strict=True)],
        }
