"""Works out the settings of a sampler that can only be seen through its log-probs.

Shapes: N tokens, each with the V logits that it was sampled from, or with fewer columns that sum them up.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_TEMPERATURES = [step / 20 for step in range(2, 41)]
_PENALTIES = [step / 20 for step in range(16, 41)] + [2.5, 3.0]
_TOP_KS = [0, *range(1, 13), 15, 16, 20, 25, 30, 32, 40, 50, 64, 100, 128, 200, 256, 500, 512, 1000]
_TOP_PS = [1.0, 0.99, 0.98, 0.97, 0.92, *(step / 20 for step in range(19, 1, -1))]
_MIN_PS = [0.0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5]
_MOST_BANS = 32
_HEAD = 1024  # the likeliest ids, which a summary keeps
_BINS = 512  # for the other ids
_DEPTH = 32.0  # the nats that the bins span
_PATTERN = 0.1  # Above this, `Observations.pattern` is more than rounding gives.
_FEWEST_FOR_A_PATTERN = 48  # tokens


@dataclass(frozen=True)
class SamplerModel:
    """A guess at a sampler's settings. The names of the fields are stored."""

    temperature: float
    repetition_penalty: float = 1.0
    banned: tuple[int, ...] = ()
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def changed_settings(self, temperature: float) -> list[str]:
        """Return the names of the settings that differ from plain sampling at `temperature`."""
        return [name for name, plain in vars(SamplerModel(temperature)).items() if getattr(self, name) != plain]

    def with_setting(self, name: str, value: Any) -> "SamplerModel":
        return replace(self, **{name: value})

    def without(self, names: Iterable[str], temperature: float) -> "SamplerModel":
        """Return this model with those settings as in plain sampling at `temperature`."""
        plain = SamplerModel(temperature)
        return replace(self, **{name: getattr(plain, name) for name in names})


@dataclass(frozen=True)
class Observations:
    """Sampled tokens, with the trainer's logits and the sampler's log-probs."""

    logits: Tensor  # (N, V)
    seen: Tensor  # (N, V), true for ids in the token's context
    tokens: Tensor  # (N,)
    logps: Tensor  # (N,), as the sampler reported them
    # In a summary, `tokens` are columns too:
    ids: Tensor | None = None  # (N, V), -1 for a column that stands for many
    log_counts: Tensor | None = None  # (N, V), of the ids that each column stands for

    def take(self, index: Tensor | slice) -> "Observations":
        return replace(self, **{name: value[index] for name, value in vars(self).items() if value is not None})

    def summary(self) -> "Observations":
        """Keep the likeliest ids and make a histogram of the rest, so that a fit costs the same at any vocabulary."""
        if self.ids is not None or self.logits.size(1) <= _HEAD + _BINS:
            return self
        tokens = self.tokens[:, None]
        ids = torch.cat([tokens, self.logits.scatter(1, tokens, -torch.inf).topk(_HEAD, dim=1).indices], dim=1)
        head = self.logits.gather(1, ids)  # The sampled token comes first.
        top = head[:, -1:]
        width = (top - self.logits.amin(dim=1, keepdim=True)).clamp(1e-6, _DEPTH) / (_BINS - 1)
        # The head goes into one more bin, which is dropped.
        bins = ((top - self.logits) / width).clamp(0, _BINS - 1).long().scatter(1, ids, _BINS)
        empty = head.new_zeros(len(head), _BINS + 1)
        counts = empty.scatter_add(1, bins, head.new_ones(()).expand_as(bins))[:, :-1]
        means = torch.where(counts > 0, empty.scatter_add(1, bins, self.logits)[:, :-1] / counts, -1e4)
        return Observations(
            logits=torch.cat([head, means], dim=1),
            seen=pad(self.seen.gather(1, ids), (0, _BINS)),
            tokens=torch.zeros_like(self.tokens),
            logps=self.logps,
            ids=pad(ids, (0, _BINS), value=-1),
            log_counts=pad(counts.clamp(min=1).log(), (_HEAD + 1, 0)),
        )

    def error(self, model: SamplerModel) -> float:
        return float((self.predict(model) - self.logps).abs().mean())

    def predict(self, model: SamplerModel) -> Tensor:
        """Return the log-prob that a sampler with these settings would report for each token."""
        scores = self._adjusted(model) / model.temperature
        logps = self._log_masses(scores).gather(1, self.tokens[:, None])[:, 0]
        if (model.top_k, model.top_p, model.min_p) == (0, 1.0, 0.0):
            return logps
        return logps - _log_kept_mass(*self._ordered(scores), [model.top_k], [model.top_p], [model.min_p]).flatten()

    def pattern(self, model: SamplerModel) -> float:
        """Return the share of the squared error that follows a setting's footprint, beyond what chance would give.

        Rounding is as often up as down, whatever the token. A cut tail raises every log-prob, the more so the flatter
        the distribution, and a temperature or a penalty moves each in step with its logit.
        """
        logits = self._adjusted(model)
        probabilities = self._log_masses(logits / model.temperature).exp()

        def beside_the_mean(values: Tensor) -> Tensor:
            return values.gather(1, self.tokens[:, None])[:, 0] - (probabilities * values).sum(dim=1)

        likeliest = probabilities.gather(1, logits.topk(min(20, logits.size(1) // 2), dim=1).indices)
        shapes = [
            torch.ones_like(self.logps),
            1 - likeliest.sum(dim=1),  # the tail's mass
            likeliest[:, 0],
            beside_the_mean(logits),  # a temperature
            beside_the_mean(logits.abs() * self.seen),  # a repetition penalty
        ]
        footprints = torch.stack(shapes, dim=1).cpu().double()
        errors = (self.predict(model) - self.logps).cpu().double()
        explained = footprints @ (footprints.pinverse(1e-6) @ errors)
        share = float(explained.square().sum() / errors.square().sum().clamp(min=1e-30))
        return share - 3 * len(shapes) / len(errors)

    def is_rounding(self, model: SamplerModel, floor: float) -> bool:
        """Return whether what `model` leaves unexplained is small and has no pattern."""
        if len(self.tokens) < _FEWEST_FOR_A_PATTERN:
            return False
        return self.error(model) <= floor and self.pattern(model) < _PATTERN

    def best_truncation(
        self, model: SamplerModel, temperatures: Sequence[float], ks: list[int], ps: list[float], min_ps: list[float]
    ) -> SamplerModel:
        """Search the settings jointly, since a lower temperature and a truncation can pass for one another."""
        ordered, log_counts, rank = self._ordered(self._adjusted(model))
        found = []
        for temperature in temperatures:
            logps = (ordered / temperature + log_counts).log_softmax(dim=1).gather(1, rank[:, None])
            log_kept = _log_kept_mass(ordered / temperature, log_counts, rank, ks, ps, min_ps)
            errors = log_kept.sub_(logps[:, 0] - self.logps).abs_().mean(dim=-1)
            k, p, m = torch.unravel_index(errors.argmin(), errors.shape)
            best = replace(model, temperature=temperature, top_k=ks[k], top_p=ps[p], min_p=min_ps[m])
            found.append((float(errors.min()), best))
        return min(found, key=lambda item: item[0])[1]

    def with_bans(self, model: SamplerModel) -> SamplerModel:
        """Banned ids hand their mass to the rest, so pick ids one by one until they add up to the missing mass."""
        ids = self._ids()
        masses = self._log_masses(self._adjusted(model) / model.temperature).exp()
        candidates = ids.gather(1, masses.topk(min(2 * _MOST_BANS, ids.size(1)), dim=1).indices).unique()
        columns = torch.searchsorted(candidates, ids.contiguous()).clamp(max=len(candidates) - 1)
        may_be_banned = (
            (candidates[columns] == ids) & (ids >= 0) & ~torch.isin(ids, ids.gather(1, self.tokens[:, None]))
        )
        probabilities = masses.new_zeros(len(ids), len(candidates)).scatter_add(1, columns, masses * may_be_banned)
        missing = 1 - (self.predict(model) - self.logps).exp()
        banned: list[int] = []
        for _ in range(_MOST_BANS):
            errors = (missing[:, None] - probabilities).abs().mean(dim=0)
            if errors.min() >= 0.98 * missing.abs().mean():
                break
            banned.append(int(errors.argmin()))
            missing = missing - probabilities[:, banned[-1]]
            probabilities[:, banned[-1]] = 0
        return replace(model, banned=tuple(candidates[sorted(banned)].tolist()))

    def _adjusted(self, model: SamplerModel) -> Tensor:
        """Return the logits after the penalty and the bans."""
        logits = self.logits
        penalty = model.repetition_penalty
        if penalty != 1.0:
            logits = torch.where(self.seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if model.banned:
            logits = logits.masked_fill(torch.isin(self._ids(), self.tokens.new_tensor(model.banned)), -1e4)
        return logits

    def _ids(self) -> Tensor:
        if self.ids is not None:
            return self.ids
        return torch.arange(self.logits.size(1), device=self.logits.device).expand_as(self.logits)

    def _log_masses(self, scores: Tensor) -> Tensor:
        return (scores if self.log_counts is None else scores + self.log_counts).log_softmax(dim=1)

    def _ordered(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores from the highest down, their log-counts, and the sampled token's place among them."""
        rank = (scores > scores.gather(1, self.tokens[:, None])).sum(dim=1)
        ordered, order = scores.sort(dim=1, descending=True)
        log_counts = torch.zeros_like(ordered) if self.log_counts is None else self.log_counts.gather(1, order)
        return ordered, log_counts, rank


def _log_kept_mass(
    ordered: Tensor, log_counts: Tensor, rank: Tensor, ks: list[int], ps: list[float], min_ps: list[float]
) -> Tensor:
    """(ks, ps, min_ps, N): the log of the mass left by top-k, top-p and then min-p. The sampled token always stays."""
    mass = (ordered + log_counts).softmax(dim=1).cumsum(dim=1)
    columns = ordered.size(1)
    by_k = mass[:, rank.new_tensor([min(k or columns, columns) - 1 for k in ks]), None]
    targets = (by_k * mass.new_tensor([p if p < 1 else 2.0 for p in ps])).flatten(1)
    cuts = torch.searchsorted(mass, targets).clamp(max=columns - 1)
    # A cut inside a column of many ids lands on its target.
    by_p = torch.where(log_counts.gather(1, cuts) > 0, targets, mass.gather(1, cuts)).view(len(mass), len(ks), len(ps))
    above = torch.searchsorted(-ordered, -ordered[:, :1] - mass.new_tensor(min_ps).log(), right=True)
    least = mass.gather(1, rank[:, None])
    # The grid has a million cells, so all but the last minimum is done before it is spanned, with the tokens innermost.
    by_k_and_p = by_p.minimum(by_k).maximum(least[..., None]).log().permute(1, 2, 0).contiguous()
    by_min_p = mass.gather(1, above - 1).maximum(least).log().T.contiguous()
    return by_k_and_p[:, :, None].minimum(by_min_p)


def _tuned(data: Observations, model: SamplerModel, name: str, grid: Sequence[float]) -> SamplerModel:
    """Return `model` with the best value of one setting: first from the grid, and then in finer steps."""

    def best(values: Sequence[float]) -> SamplerModel:
        return min((model.with_setting(name, value) for value in values), key=data.error)

    model = best([getattr(model, name), *grid])
    for step in (0.01, 0.001):
        model = best([round(getattr(model, name) + offset * step, 3) for offset in (0, -1, 1, -2, 2, -3, 3, -5, 5)])
    return model


def fit_temperature(data: Observations, temperature: float) -> SamplerModel:
    return _tuned(_thinned(data), SamplerModel(temperature), "temperature", _TEMPERATURES)


def _thinned(data: Observations) -> Observations:
    """Return evenly spread tokens, few enough for a search."""
    wanted = 128 if data.ids is None else 48
    return data.take(slice(None, None, max(len(data.tokens) // wanted, 1)))


def _candidates(data: Observations, temperature: float) -> Iterator[SamplerModel]:
    """Yield fits from the simplest explanation on, so that the search can stop early."""
    plain = SamplerModel(temperature)
    heated = fit_temperature(data, temperature)
    yield heated
    penalized = _tuned(data, plain, "repetition_penalty", _PENALTIES)
    yield penalized
    both = _tuned(data, heated, "repetition_penalty", _PENALTIES)
    for _ in range(3):
        both = _tuned(data, both, "temperature", _TEMPERATURES)
        both = _tuned(data, both, "repetition_penalty", _PENALTIES)
    yield both
    for model in (plain, min(penalized, both, key=data.error)):
        model = data.best_truncation(model, [temperature, *_TEMPERATURES], _TOP_KS, _TOP_PS, _MIN_PS)
        yield model
        nearby = [round(model.temperature + step / 100, 2) for step in (0, -1, 1, -2, 2, -3, 3)]
        ks = [0, *range(max(model.top_k // 2, 1), min(2 * model.top_k, 128)), model.top_k]
        model = data.best_truncation(model, nearby, ks, [step / 100 for step in range(100, 4, -1)], [0.0, model.min_p])
        yield _tuned(data, model, "repetition_penalty", _PENALTIES)
    for start in (plain, *(SamplerModel(value) for value in _TEMPERATURES[::2])):
        yield data.with_bans(start)


def fit_sampler(data: Observations, temperature: float, good_enough: float) -> SamplerModel:
    """Return the simplest settings that give the log-probs. They are searched on some tokens and judged on all."""
    data = data.summary()
    is_exact = data.ids is None  # Where the search is cheap, it goes on for a closer fit.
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
    for name in best.changed_settings(temperature):
        simpler = best.without([name], temperature)
        if data.error(simpler) <= 1.25 * best_error + 1e-4:
            best = simpler
    return _rounded(data, best)


def _rounded(data: Observations, model: SamplerModel) -> SamplerModel:
    """People set 0.9 and not 0.895, so a round value that fits as well is the likelier one."""
    allowed = 1.1 * data.error(model) + 1e-5
    usual = {"temperature": _TEMPERATURES, "repetition_penalty": _PENALTIES, "top_p": _TOP_PS, "top_k": _TOP_KS}
    for name, values in usual.items():
        fitted = getattr(model, name)
        nearest = min((abs(value - fitted), value) for value in values)[1]
        for value in (nearest, round(fitted, 2)):
            rounder = model.with_setting(name, value)
            if data.error(rounder) <= allowed:
                model = rounder
                break
    return model
