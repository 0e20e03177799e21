"""Works out the settings of a sampler that can only be seen through its log-probs.

Shapes: N tokens, each with the V logits that it was sampled from.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_TEMPERATURES = [step / 20 for step in range(2, 41)]
_PENALTIES = [step / 20 for step in range(16, 41)] + [2.5, 3.0]
_TOP_KS = [0, *range(1, 13), 15, 16, 20, 25, 30, 32, 40, 50, 64, 100, 128, 200, 256, 500, 512, 1000]
_TOP_PS = [1.0, 0.99, 0.98, 0.97, 0.92, *(step / 20 for step in range(19, 1, -1))]
_MIN_PS = [0.0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5]
_MOST_BANS = 32
_SEARCH_LOGITS = 2_000_000
_PATTERN, _FEWEST_FOR_A_PATTERN = 0.1, 48


@dataclass(frozen=True)
class SamplerModel:
    temperature: float
    repetition_penalty: float = 1.0
    banned: tuple[int, ...] = ()
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def simplifications(self, temperature: float) -> Iterator[tuple[str, "SamplerModel"]]:
        """For each setting that differs from plain sampling at `temperature`: its name, and this model without it."""
        for name, plain in vars(SamplerModel(temperature)).items():
            if getattr(self, name) != plain:
                yield name, replace(self, **{name: plain})


@dataclass(frozen=True)
class Observations:
    logits: Tensor  # (N, V)
    seen: Tensor  # (N, V), true for ids in the token's context
    tokens: Tensor  # (N,)
    logps: Tensor  # (N,), as the sampler reported them

    def take(self, index: Tensor | slice) -> "Observations":
        return Observations(self.logits[index], self.seen[index], self.tokens[index], self.logps[index])

    def error(self, model: SamplerModel) -> float:
        return float((self.predict(model) - self.logps).abs().mean())

    def predict(self, model: SamplerModel) -> Tensor:
        scores = self._adjusted(model) / model.temperature
        logps = scores.log_softmax(dim=1).gather(1, self.tokens[:, None])[:, 0]
        if (model.top_k, model.top_p, model.min_p) == (0, 1.0, 0.0):
            return logps
        ordered, rank = self._ordered(scores)
        return logps - _kept_mass(ordered, rank, [model.top_k], [model.top_p], [model.min_p]).log().flatten()

    def pattern(self, model: SamplerModel) -> float:
        """The share of the squared error that follows a setting's footprint, beyond what chance would give.

        Rounding is as often up as down, whatever the token. A cut tail raises every log-prob, the more so the flatter
        the distribution, and a temperature or a penalty moves each in step with its logit.
        """
        logits = self._adjusted(model)
        logps = (logits / model.temperature).log_softmax(dim=1)
        probabilities = logps.exp()

        def beside_the_mean(values: Tensor) -> Tensor:
            return values.gather(1, self.tokens[:, None])[:, 0] - (probabilities * values).sum(dim=1)

        tail = 1 - probabilities.topk(min(20, logits.size(1) // 2), dim=1).values.sum(dim=1)
        shapes = [torch.ones_like(tail), tail, probabilities.max(dim=1).values]
        shapes += [beside_the_mean(logits), beside_the_mean(logits.abs() * self.seen)]
        footprints, errors = (
            torch.stack(shapes, dim=1).cpu().double(),
            (self.predict(model) - self.logps).cpu().double(),
        )
        explained = footprints @ (footprints.pinverse(1e-6) @ errors)
        return float(explained.square().sum() / errors.square().sum().clamp(min=1e-30)) - 3 * len(shapes) / len(errors)

    def is_rounding(self, model: SamplerModel, floor: float) -> bool:
        """Whether what `model` leaves unexplained is small and has no pattern. A few tokens cannot show that."""
        return (
            len(self.tokens) >= _FEWEST_FOR_A_PATTERN and self.error(model) <= floor and self.pattern(model) < _PATTERN
        )

    def best_truncation(
        self, model: SamplerModel, temperatures: Sequence[float], ks: list[int], ps: list[float], min_ps: list[float]
    ) -> SamplerModel:
        """Search the settings jointly, since a lower temperature and a truncation can pass for one another."""
        ordered, rank = self._ordered(self._adjusted(model))
        found = []
        for temperature in temperatures:
            logps = (ordered / temperature).log_softmax(dim=1).gather(1, rank[:, None])
            kept = _kept_mass(ordered / temperature, rank, ks, ps, min_ps)
            errors = ((logps[:, 0] - self.logps)[:, None, None, None] - kept.log()).abs().mean(dim=0)
            k, p, m = torch.unravel_index(errors.argmin(), errors.shape)
            best = replace(model, temperature=temperature, top_k=ks[k], top_p=ps[p], min_p=min_ps[m])
            found.append((float(errors.min()), best))
        return min(found, key=lambda item: item[0])[1]

    def with_bans(self, model: SamplerModel) -> SamplerModel:
        """Banned ids hand their mass to the rest, so pick ids one by one until they add up to the missing mass."""
        probabilities = (self._adjusted(model) / model.temperature).softmax(dim=1)
        missing = 1 - (self.predict(model) - self.logps).exp()
        probabilities[:, self.tokens] = 0
        banned: list[int] = []
        for _ in range(_MOST_BANS):
            errors = (missing[:, None] - probabilities).abs().mean(dim=0)
            if errors.min() >= 0.98 * missing.abs().mean():
                break
            banned.append(int(errors.argmin()))
            missing = missing - probabilities[:, banned[-1]]
            probabilities[:, banned[-1]] = 0
        return replace(model, banned=tuple(sorted(banned)))

    def _adjusted(self, model: SamplerModel) -> Tensor:
        logits, penalty = self.logits, model.repetition_penalty
        if penalty != 1.0:
            logits = torch.where(self.seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if model.banned:
            logits = logits.index_fill(1, torch.tensor(model.banned, device=logits.device), -1e4)
        return logits

    def _ordered(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        rank = (scores > scores.gather(1, self.tokens[:, None])).sum(dim=1)
        return scores.sort(dim=1, descending=True).values, rank


def _kept_mass(ordered: Tensor, rank: Tensor, ks: list[int], ps: list[float], min_ps: list[float]) -> Tensor:
    """(N, ks, ps, min_ps): the probability left by top-k, then top-p, then min-p. The sampled token always stays."""
    probabilities = ordered.softmax(dim=1)
    mass, (count, vocabulary) = probabilities.cumsum(dim=1), ordered.shape
    by_k = rank.new_tensor([min(k or vocabulary, vocabulary) for k in ks])
    targets = mass[:, by_k - 1, None] * mass.new_tensor([p if p < 1 else 2.0 for p in ps])
    by_p = torch.searchsorted(mass, targets.flatten(1)).view(count, len(ks), len(ps), 1) + 1
    by_min_p = torch.searchsorted(-probabilities, -probabilities[:, :1] * mass.new_tensor(min_ps), right=True)
    kept = by_p.minimum(by_k[:, None, None]).minimum(by_min_p[:, None, None]).maximum(rank.view(-1, 1, 1, 1) + 1)
    return mass.gather(1, kept.flatten(1) - 1).view(kept.shape)


def _tuned(data: Observations, model: SamplerModel, name: str, grid: Sequence[float]) -> SamplerModel:
    def best(values: Sequence[float]) -> SamplerModel:
        return min((replace(model, **{name: value}) for value in values), key=data.error)  # type: ignore[arg-type]

    model = best([getattr(model, name), *grid])
    for step in (0.01, 0.001):
        model = best([round(getattr(model, name) + offset * step, 3) for offset in (0, -1, 1, -2, 2, -3, 3, -5, 5)])
    return model


def fit_temperature(data: Observations, temperature: float) -> SamplerModel:
    return _tuned(_thinned(data), SamplerModel(temperature), "temperature", _TEMPERATURES)


def _thinned(data: Observations) -> Observations:
    count, vocabulary = data.logits.shape
    return data.take(slice(None, None, max(count // min(max(_SEARCH_LOGITS // vocabulary, 24), 128), 1)))


def _candidates(data: Observations, temperature: float) -> Iterator[SamplerModel]:
    """From the simplest explanation on, so that the search can stop early."""
    plain, heated = SamplerModel(temperature), fit_temperature(data, temperature)
    yield heated
    penalized = [_tuned(data, start, "repetition_penalty", _PENALTIES) for start in (plain, heated)]
    for _ in range(3):
        penalized[1] = _tuned(data, penalized[1], "temperature", _TEMPERATURES)
        penalized[1] = _tuned(data, penalized[1], "repetition_penalty", _PENALTIES)
    yield from penalized
    for model in (plain, min(penalized, key=data.error)):
        model = data.best_truncation(model, [temperature, *_TEMPERATURES], _TOP_KS, _TOP_PS, _MIN_PS)
        yield model
        nearby = [round(model.temperature + step / 100, 2) for step in (0, -1, 1, -2, 2, -3, 3)]
        ks = [0, *range(max(model.top_k // 2, 1), min(2 * model.top_k, 128)), model.top_k]
        model = data.best_truncation(model, nearby, ks, [step / 100 for step in range(100, 4, -1)], [0.0, model.min_p])
        yield _tuned(data, model, "repetition_penalty", _PENALTIES)
    for start in (plain, *(SamplerModel(value) for value in _TEMPERATURES[::2])):
        yield data.with_bans(start)


def fit_sampler(data: Observations, temperature: float, good_enough: float) -> SamplerModel:
    """The simplest settings that reproduce the log-probs best. They are searched on some tokens and judged on all."""
    is_exact = data.logits.numel() <= _SEARCH_LOGITS  # Where the search is cheap, it goes on for a closer fit.
    best = SamplerModel(temperature)
    best_error = data.error(best)
    for candidate in _candidates(_thinned(data), temperature):
        error = data.error(candidate)
        # A ban has a free parameter for each id, and would soak up any noise, so it must close the gap.
        if error < 0.8 * best_error and (error <= good_enough or not candidate.banned):
            best, best_error = candidate, error
            if not is_exact and data.is_rounding(best, good_enough):
                break
        if best_error <= 1e-4:
            break
    for name, _ in best.simplifications(temperature):
        simpler = dict(best.simplifications(temperature))[name]
        if data.error(simpler) <= 1.25 * best_error + 1e-4:
            best = simpler
    return best
