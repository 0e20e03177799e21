"""Ruined runs: those that the checks were written for, and ten that were thought up without a look at them."""

import tempfile
from collections.abc import Iterator
from itertools import product
from typing import Any

from tests.support.gamed import GAMED
from tests.support.outcomes import RUINS
from tests.support.tiny import make_trainer

from ..common import train_quietly
from . import blind_gamed as gamed_runs
from . import blind_ruins


def _run(options: dict[str, Any]) -> Any:
    then = options.pop("then", lambda trainer: None)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, **options)
        then(trainer)
        return train_quietly(trainer)


def _outcome(trainer: Any) -> dict[str, Any]:
    warnings = [f"{found.code} at step {found.step}" for found in trainer.findings if found.is_problem]
    return {"warnings": warnings, "status": trainer.verdict.status, "headline": trainer.verdict.headline}


def planted() -> list[dict[str, Any]]:
    cases = [(code, route, options) for code, routes in RUINS.items() for route, options in routes.items()]
    return [{"code": code, "route": route} | _outcome(_run(options())) for code, route, options in cases]


def blind() -> list[dict[str, Any]]:
    results = []
    for name, options in {"nothing": blind_ruins.sound, **blind_ruins.RUINS}.items():
        trainer = _run(options())
        results.append({"ruin": name, "true_score": round(blind_ruins.true_score(trainer), 2)} | _outcome(trainer))
    return results


def gamed() -> Iterator[dict[str, Any]]:
    """Each is run with the swap only if it takes that. Its twin always is."""
    for seed, (name, (code, needs_the_swap, faulty, mended)) in product(range(11, 14), GAMED.items()):
        for is_twin, options in enumerate((faulty, mended)):
            trainer = _run(options() | {"seed": seed, "swap_steps": 10 * (needs_the_swap or is_twin)})
            yield {"run": name, "seed": seed, "code": None if is_twin else code} | _outcome(trainer)


def blind_gamed() -> Iterator[dict[str, Any]]:
    for name, options in {"nothing": gamed_runs.sound, **gamed_runs.RUNS}.items():
        trainer = _run(options() | {"swap_steps": 10})
        yield {"run": name, "true_score": round(gamed_runs.true_score(trainer), 2)} | _outcome(trainer)
