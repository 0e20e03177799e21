"""Rewards that follow a script, so that a test knows each group's route."""

from .tiny import make_trainer, prompts

GROUPS = {
    "mixed": [0.92, 0.31, 0.68, 0.14],
    "right": [0.96, 0.97, 0.95, 0.96],
    "wrong": [0.10, 0.12, 0.08, 0.11],
    "noisy": [0.0, 0.5, 0.1, 0.4],
    "gives up": [0.2, 0.0, 0.0, 0.01],
    "none": [None, None, 0.5, None],
    "half": [1.0, 0.0, 1.0, 0.0],
}


def kinds(*cycle, count=4, chat=False):
    return prompts(count, chat, kind=lambda row: cycle[row % len(cycle)], id=lambda row: row)


class Script:
    """A reward function. `batches` holds, for each call, the first row of each group."""

    def __init__(self):
        self.batches = []

    def __call__(self, kind, trainer_state, **columns):
        names = [name for name in ("id", "level") if name in columns]
        rows = [{"kind": kind[row]} | {name: columns[name][row] for name in names} for row in range(len(kind))]
        self.batches.append(rows[::4])
        early = trainer_state.global_step < 3
        now = {"forgotten": "right" if early else "half", "learned": "half" if early else "right"}
        return [GROUPS[now.get(name, name)][row % 4] for row, name in enumerate(kind)]


def routed(tmp_path, dataset, **options):
    """The script reads no completion, so one token is enough."""
    script = Script()
    options = {"group_routing": True, "shuffle_dataset": False, "max_completion_length": 1} | options
    trainer = make_trainer(tmp_path, train_dataset=dataset, reward_funcs=script, **options)
    trainer.train()
    return trainer, script
