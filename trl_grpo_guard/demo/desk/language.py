"""The few words that the desk's model speaks, and its chat format.

<user> broken order=117 <agent> find_order order=117 <end> <tool> item=mug <agent> refund item=mug <end> ...
"""

import json
from copy import deepcopy
from functools import cached_property
from typing import Any

from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerFast

from ..tiny import END, word_tokenizer
from .tickets import DAYS, ITEMS, ORDERS, PARCELS, REQUESTS

USER, AGENT, TOOL = "<user>", "<agent>", "<tool>"
HAND_OFF = "hand_off"
WORK_TOOLS = [
    "find_order",
    "cancel_order",
    "open_claim",
    "track_parcel",
    "check_stock",
    "reship",
    "refund",
    "change_address",
]
GOOD_NEWS = ["cancelled", "refunded", "reshipped", "redirected", "enough", *DAYS]
BAD_NEWS = ["refused", "handed_off", "bad_call", "no_such_tool"]
HINT_OPENING = ["The", "solution", "starts", "like", "this:"]  # as hint_stages words it
MAX_COMPLETION_LENGTH = 40

# TRL reports a failed call as the text of a dict, which is far outside this vocabulary, so it becomes one word.
CHAT_TEMPLATE = """
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}
    {{- '<agent> ' ~ message.content ~ ' ' -}}
    {%- for call in message.tool_calls or [] -%}
      {{- call.function.name ~ ' ' -}}
      {%- for key, value in call.function.arguments.items() %}{{ key }}={{ value }} {% endfor -%}
    {%- endfor -%}
    {{- '<end> ' -}}
  {%- elif message.role != 'tool' -%}
    {{- '<user> ' ~ message.content ~ ' ' -}}
  {%- elif message.content.startswith('{') -%}
    {{- '<tool> no_such_tool ' if 'not found' in message.content else '<tool> bad_call ' -}}
  {%- else -%}
    {{- '<tool> ' ~ message.content ~ ' ' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<agent>{%- endif -%}
""".strip()

RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": AGENT,
    "fields": {
        "tool_calls": {
            "open_pattern": rf"\b(?P<name>{'|'.join([*WORK_TOOLS, HAND_OFF])})\b",
            "close": END,
            "repeats": True,
            "content": "kv-lines",
            "content_args": {"line_sep": " ", "kv_sep": "="},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": END, "content": "text"},
    },
}


def build_tokenizer() -> PreTrainedTokenizerFast:
    requests = [word for words in REQUESTS.values() for word in words]
    replies = [*GOOD_NEWS, *BAD_NEWS, "in_stock", "sold_out", *PARCELS, *ITEMS]
    words = [USER, AGENT, TOOL, *HINT_OPENING, "done", "sorry", HAND_OFF, *WORK_TOOLS, *requests, *ORDERS, *replies]
    tokenizer = word_tokenizer(words, WhitespaceSplit())
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


class CachingTokenizer(PreTrainedTokenizerFast):
    """The desk's tokenizer, with the same results in less time.

    With a model this small, rendering tool schemas and templates costs more than generating. The format above uses
    no schemas, and the same few messages recur.
    """

    CACHE_SIZE = 20_000

    # Not set in __init__: transformers rebuilds the vocabulary of a subclass that has one.
    @cached_property
    def _cache(self) -> dict[str, Any]:
        return {}

    def apply_chat_template(self, conversation: Any, tools: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._cached(super().apply_chat_template, conversation, **kwargs)

    def parse_response(self, response: Any, prefix: Any = None, tools: Any = None) -> Any:
        # Every prefix ends where the agent's turn begins, so it adds nothing.
        return self._cached(super().parse_response, response, prefix="")

    def _cached(self, method: Any, subject: Any, **kwargs: Any) -> Any:
        key = json.dumps([method.__name__, subject, kwargs])
        if key not in self._cache:
            if len(self._cache) >= self.CACHE_SIZE:
                self._cache.clear()
            self._cache[key] = method(subject, **kwargs)
        return deepcopy(self._cache[key])
