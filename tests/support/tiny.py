"""Tiny random models, and trainers around them."""

import copy
import functools
import gc
import tempfile
from contextlib import suppress
from pathlib import Path

import accelerate.utils.imports
import jinja2
import torch
import trl.trainer.grpo_trainer
import trl.trainer.utils
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from trl_grpo_guard import GuardedGRPOConfig, GuardedGRPOTrainer
from trl_grpo_guard.monitor.errors import NonFiniteWeightsError

# Accelerate collects garbage whenever training starts, and walking the imported libraries takes a third of a tiny run.
# Note that gc.get_objects() leaves out what is frozen.
gc.freeze()
# Accelerate parses PEFT's metadata anew each time that it unwraps a model.
accelerate.utils.imports._is_package_available = functools.cache(accelerate.utils.imports._is_package_available)
# For each checkpoint's model card, TRL compiles a template and looks up five versions.
jinja2.Environment.compile = functools.cache(jinja2.Environment.compile)
trl.trainer.utils.version = functools.cache(trl.trainer.utils.version)
# For a device that is not there, torch notes each seed with a formatted traceback.
for _device in (torch.cuda, torch.xpu):
    if not _device.is_available():
        _device.manual_seed_all = lambda seed: None

# What the running test's file has set with `pytest.mark.tiny`: see conftest.py.
SETTINGS_OF_THE_FILE = {}

PAD, EOS, BOS = 0, 1, 2
# transformers renamed it.
CHECKPOINTING = (
    "activation_checkpointing" if hasattr(GRPOConfig, "activation_checkpointing") else "gradient_checkpointing"
)
LETTERS = list("abcdefghij")
WORDS = ["<pad>", "<eos>", "<bos>", "<unk>", "<user>", "<agent>", "<tool>", "look", "give_up", *LETTERS]

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ {'assistant': '<agent>', 'tool': '<tool>'}.get(m.role, '<user>') }} {{ m.content }} "
    "{% for c in m.tool_calls or [] %}{{ c.function.name }} "
    "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }} {% endfor %}{% endfor %}"
    "{% if m.role == 'assistant' %}<eos> {% endif %}{% endfor %}{% if add_generation_prompt %}<agent>{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<agent>",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\b(?P<name>look|give_up)\b",
            "close": "<eos>",
            "repeats": True,
            "content": "kv-lines",
            "content_args": {"line_sep": " ", "kv_sep": "="},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<eos>", "content": "text"},
    },
}

_ROTARY = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
_ARCHITECTURES = {
    "llama": _ROTARY,
    "qwen2": _ROTARY,
    "qwen3": _ROTARY,
    "mistral": _ROTARY,
    "gemma2": _ROTARY,
    "mixtral": _ROTARY | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "phi3": _ROTARY,
    "olmo2": _ROTARY,
    "granite": _ROTARY,
    "smollm3": _ROTARY,
    "gemma3_text": _ROTARY,
    "gpt_oss": _ROTARY | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen2_moe": _ROTARY | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": _ROTARY | {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "gpt_neox": {"intermediate_size": 64},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
_MODELS = tempfile.TemporaryDirectory(prefix="tiny-models-")


def make_tokenizer(adds_bos=False):
    backend = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = WhitespaceSplit()
    if adds_bos:
        backend.post_processor = TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<eos>",
        bos_token="<bos>",
        unk_token="<unk>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    return tokenizer


@functools.cache
def model_folder(architecture="llama", **overrides):
    """A saved two-layer model. Its weights are large enough for its next token to be far from uniform."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 256}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    settings = sizes | tokens | {"initializer_range": 0.2} | _ARCHITECTURES[architecture] | overrides
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    folder = tempfile.mkdtemp(dir=_MODELS.name)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


_load = trl.trainer.grpo_trainer.create_model_from_path
_LOADED = {}


def _load_once(path, **options):
    """Nothing changes a folder of `model_folder`, and a copy of its model takes a fifth of the time of loading."""
    if not str(path).startswith(_MODELS.name) or torch.distributed.is_initialized():
        return _load(path, **options)
    key = path, repr(options)
    if key not in _LOADED:
        _LOADED[key] = _load(path, **options)
    return copy.deepcopy(_LOADED[key])


trl.trainer.grpo_trainer.create_model_from_path = _load_once


def load_model(architecture="llama", dtype=torch.float32, **overrides):
    return AutoModelForCausalLM.from_pretrained(model_folder(architecture, **overrides), dtype=dtype)


def prompts(count=32, chat=False, **columns):
    """Distinct prompts of unequal length. A column is a list, or a function of the row's number."""
    texts = [" ".join([*(LETTERS[int(digit)] for digit in str(row)), *"j" * (row % 3), "a"]) for row in range(count)]
    columns = {name: list(map(value, range(count))) if callable(value) else value for name, value in columns.items()}
    return Dataset.from_dict(
        {"prompt": [[{"role": "user", "content": t}] for t in texts] if chat else texts, **columns}
    )


@functools.cache
def _default_prompts():
    return prompts()


def early_letters(completion_ids, **kwargs):
    """The share of tokens from a to e, which varies within groups and can be learned."""
    return [sum(WORDS[token] in "abcde" for token in ids) / len(ids) for ids in completion_ids]


def look() -> str:
    """Look something up."""
    return "c d"


def give_up() -> str:
    """Hand the task to a person."""
    return "j"


def make_trainer(tmp_path, stock=False, plain_config=False, **options):
    """Options that are config fields go to the config, and the rest to the trainer. A step has 4 groups of 4."""
    config_class = GRPOConfig if stock or plain_config else GuardedGRPOConfig
    settings = {
        "output_dir": str(Path(tmp_path) / "run"),
        "max_steps": 3,
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "max_completion_length": 8,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        CHECKPOINTING: False,
        "disable_tqdm": True,
    }
    settings |= {name: value for name, value in SETTINGS_OF_THE_FILE.items() if hasattr(config_class, name)}
    model_overrides = {name: value for name, value in SETTINGS_OF_THE_FILE.items() if name == "num_hidden_layers"}
    settings |= {name: options.pop(name) for name in list(options) if name in config_class.__dataclass_fields__}
    dataset = copy.copy(_default_prompts())
    arguments = {"reward_funcs": early_letters, "train_dataset": dataset, "processing_class": make_tokenizer()}
    arguments |= {name: copy.copy(value) if isinstance(value, list) else value for name, value in options.items()}
    arguments.setdefault("model", model_folder(**model_overrides))
    trainer = (GRPOTrainer if stock else GuardedGRPOTrainer)(args=config_class(**settings), **arguments)
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(tmp_path, **options):
    trainer = make_trainer(tmp_path, **options)
    trainer.train()
    return trainer


def run(tmp_path, options):
    """Train a route of `faults.py` or `outcomes.py`, whose `then(trainer)` is called before training."""
    options = dict(options)
    then = options.pop("then", lambda trainer: None)
    trainer = make_trainer(tmp_path, **options)
    then(trainer)
    with suppress(NonFiniteWeightsError):  # The findings say so too.
        trainer.train()
    return trainer


def link(watcher, name):
    return next(each for each in watcher.verdict.links if each.name == name)


def problems(trainer_or_findings):
    findings = getattr(trainer_or_findings, "findings", trainer_or_findings)
    return {finding.code for finding in findings if finding.severity != "info"}


def finding(trainer, code):
    return next(found for found in trainer.findings if found.code == code)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if entry.get(key) is not None and "loss" in entry]


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()])
