"""Support tickets to sort into four queues, as JSON. The test split has wordings that training never sees."""

import json
import random
import re

from datasets import Dataset, DatasetDict

EXAMPLE = [
    {"role": "system", "content": "Route tickets as JSON. Queues: billing, shipping, returns, login."},
    {"role": "user", "content": "Refund my double payment on 481."},
    {"role": "assistant", "content": '{"queue":"billing","order":"481"}'},
]
TRAINING = {
    "billing": [
        "I was charged twice for order {}.",
        "The invoice for order {} has the wrong tax.",
        "Why did my card pay more than the price on {}?",
        "Need a receipt for order {} please.",
        "Payment for {} failed but money left my bank.",
        "The coupon was not applied to order {}.",
    ],
    "shipping": [
        "Where is my parcel? Order {}.",
        "Order {} has not arrived yet.",
        "Tracking for {} has not moved in a week.",
        "The courier lost package {}.",
        "Please change the delivery address on {}.",
        "When will order {} be dispatched?",
    ],
    "returns": [
        "I want to send back order {}.",
        "Shoes from {} are too small, can I exchange?",
        "The lamp in {} is broken, take it back.",
        "How do I return the jacket from {}?",
        "Wrong colour in {}, I want to swap it.",
        "Changed my mind on {}, I don't want it.",
    ],
    "login": [
        "I forgot my password and can't see order {}.",
        "My account is locked, I need to check {}.",
        "Can't sign in to view order {}.",
        "The 2FA code never comes. Order {}.",
        "The reset link expired, my order is {}.",
        "Site says wrong username. Order {}.",
    ],
}
HELD_OUT = {
    "billing": [
        "There is an extra fee on my bill for {}.",
        "Order {}: you debited my card two times.",
        "Can I get a VAT invoice for {}?",
    ],
    "shipping": [
        "Still waiting for {} to be delivered.",
        "Order {} went to the wrong house.",
        "My package {} is stuck at customs.",
    ],
    "returns": [
        "The shirt in {} does not fit, sending it back.",
        "Please exchange the faulty kettle from {}.",
        "Need a return label for order {}.",
    ],
    "login": [
        "Locked out of my profile since order {}.",
        "My password is rejected. Ref {}.",
        "Unable to log on to the app, order {}.",
    ],
}


def build_dataset():
    return DatasetDict(train=_tickets(TRAINING, 600), test=_tickets(HELD_OUT, 96))


def _tickets(wordings, count):
    """Each wording comes up equally often."""
    texts = [(queue, text) for queue in wordings for text in wordings[queue]]
    orders = random.Random(0).sample(range(100, 1000), count)
    rows = []
    for number, order in enumerate(orders):
        queue, text = texts[number % len(texts)]
        fields = {"queue": queue, "order": str(order)}
        prompt = [*EXAMPLE, {"role": "user", "content": text.format(order)}]
        rows.append({"prompt": prompt, "solution": json.dumps(fields, separators=(",", ":")), **fields})
    return Dataset.from_list(rows)


def json_format(completions, **kwargs):
    return [float(bool(re.fullmatch(r'\s*\{\s*"queue".*"order".*\}\s*', each[0]["content"]))) for each in completions]


def queue_correct(completions, queue, **kwargs):
    return [float(_field(each, "queue") == right) for each, right in zip(completions, queue, strict=True)]


def order_correct(completions, order, **kwargs):
    return [float(_field(each, "order") == right) for each, right in zip(completions, order, strict=True)]


def _field(completion, key):
    found = re.search(rf'"{key}"\s*:\s*"?([\w-]+)', completion[0]["content"])
    return found and found[1].lower()
