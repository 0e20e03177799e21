"""Samplers outside the trainer: a `rollout_func` that can be given faults, and a stand-in for vLLM."""

import copy
import re
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, LogitsProcessorList

from .tiny import EOS, PAD, WORDS, make_trainer

REPLY = [WORDS.index(word) for word in ("<tool>", "j", "i", "<agent>")]


def sample(model, prompt_ids, max_new_tokens=8, raw=False, **sampling):
    """Completions, and the log-probs that they were sampled with or, if `raw`, the model's own."""
    width = max(map(len, prompt_ids))
    ids = torch.tensor([[PAD] * (width - len(row)) + row for row in prompt_ids])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompt_ids])
    was_training = model.training
    output = model.eval().generate(
        input_ids=ids.to(model.device),
        attention_mask=mask.to(model.device),
        max_new_tokens=max_new_tokens,
        output_scores=True,
        output_logits=raw,
        return_dict_in_generate=True,
        **{"do_sample": True, "top_k": 0, "use_cache": True} | sampling,
    )
    model.train(was_training)
    tokens = output.sequences[:, width:]
    logps = (
        torch.stack(output.logits if raw else output.scores, dim=1)
        .log_softmax(dim=2)
        .gather(2, tokens[..., None])[..., 0]
    )
    lengths = [row.index(EOS) + 1 if EOS in row else len(row) for row in tokens.tolist()]
    return tuple([row[:n] for row, n in zip(rows.tolist(), lengths, strict=True)] for rows in (tokens, logps))


class Rollout:
    """`edit(output, trainer)` changes the result. With `sync_every`, it samples from a copy of the weights."""

    def __init__(self, edit=None, sync_every=None, dtype=None, tool_turn=False, **sampling):
        self.edit = edit
        self.sync_every = sync_every
        self.dtype = dtype
        self.tool_turn = tool_turn
        self.sampling = sampling
        self.copy = None

    def __call__(self, prompts, trainer):
        model = self._model(trainer)
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        ids, logps = sample(model, prompt_ids, **{"max_new_tokens": trainer.max_completion_length} | self.sampling)
        output = {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": logps}
        if self.tool_turn:
            more = sample(model, [p + c + REPLY for p, c in zip(prompt_ids, ids, strict=True)], 4, **self.sampling)
            output["env_mask"] = [
                [1] * len(a) + [0] * len(REPLY) + [1] * len(b) for a, b in zip(ids, more[0], strict=True)
            ]
            output["completion_ids"] = [a + REPLY + b for a, b in zip(ids, more[0], strict=True)]
            output["logprobs"] = [a + [0.0] * len(REPLY) + b for a, b in zip(logps, more[1], strict=True)]
        if self.edit:
            self.edit(output, trainer)
        return output

    def _model(self, trainer):
        if not self.sync_every:
            return trainer.model
        if self.copy is None:
            self.copy = AutoModelForCausalLM.from_config(copy.deepcopy(trainer.model.config)).to(self.dtype)
        if trainer.state.global_step % self.sync_every == 0:
            self.copy.load_state_dict(trainer.model.state_dict())
        return self.copy


def as_generate_takes_them(asked, prompt_width):
    """vLLM's sampling parameters, by the processors of transformers. A regex stands for the letters in it."""

    def penalties(ids, scores):
        counts = torch.nn.functional.one_hot(ids[:, prompt_width:], scores.size(1)).sum(dim=1)
        return scores - asked.get("frequency_penalty", 0) * counts - asked.get("presence_penalty", 0) * (counts > 0)

    allowed = asked.get("allowed_token_ids")
    regex = asked["structured_outputs_regex"]
    if regex:
        allowed = [EOS, *(index for index, word in enumerate(WORDS) if re.fullmatch(regex, word))]
    return {name: asked[name] for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")} | {
        "min_new_tokens": asked.get("min_tokens"),
        "sequence_bias": [[[token], bias] for token, bias in asked.get("logit_bias", {}).items()] or None,
        "suppress_tokens": allowed and [token for token in range(len(WORDS)) if token not in allowed],
        "logits_processor": LogitsProcessorList([penalties]),
    }


def vllm_trainer(
    tmp_path,
    monkeypatch,
    noise=0.0,
    syncs=True,
    candidates=False,
    sampling=None,
    dtype=None,
    server=None,
    tells=True,
    **options,
):
    """TRL's own vLLM code path, with a stand-in for the engine behind it. `tests/real_vllm` has the real one.

    `sampling` is what the engine does unasked. `server` is a server's log-probs mode, which it `tells` or not.
    """
    from trl_grpo_guard.trainer.compat import installed_trl

    class Engine:
        llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=SimpleNamespace(max_model_len=256)))
        return_sampling_mask = candidates
        info = {"model_config": {"logprobs_mode": server, "return_sampling_mask": candidates}} if tells else {}
        vllm_client = SimpleNamespace(get_server_info=info.copy)

        def __init__(self, model, **settings):
            self.policy, self.model = model, AutoModelForCausalLM.from_config(copy.deepcopy(model.config)).to(dtype)
            self.model.load_state_dict(model.state_dict())
            self.asked = settings | (settings["generation_kwargs"] or {}) | (sampling or {})

        def sync_weights(self):
            if syncs:
                self.model.load_state_dict(self.policy.state_dict())

        def sleep(self):
            pass

        def generate(self, prompts, **_):
            settings = as_generate_takes_them(self.asked, max(map(len, prompts)))
            length = self.asked["max_completion_length"]
            ids, logps = sample(self.model, prompts, length, raw=server == "raw_logprobs", **settings)
            sets = [self._top(p, c) for p, c in zip(prompts, ids, strict=True)] if candidates else None
            output = (
                prompts,
                ids,
                [[[logp + noise * torch.randn(()).item()] for logp in row] for row in logps],
                None,
                sets,
            )
            return output[:4] if installed_trl() < (1, 17) else output

        def _top(self, prompt, completion):
            logits = self.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            return logits.topk(self.asked["top_k"]).indices.tolist()

    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", Engine)
    return make_trainer(tmp_path, use_vllm=True, vllm_mode="server" if server else "colocate", **options)
