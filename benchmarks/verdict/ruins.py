"""Ruined runs: those that the checks were written for, and ten that were thought up without a look at them."""

import tempfile
from typing import Any

from tests.support.outcomes import RUINS
from tests.support.tiny import make_trainer

from ..common import train_quietly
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
