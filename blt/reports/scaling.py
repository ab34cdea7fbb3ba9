"""Scaling fits: the best size at each budget, a law with a floor through those, and bootstrap intervals for both."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar, nnls

_RESAMPLES = 300
_EXPONENTS = (0.005, 2.0)
_SIZES_FOR_A_PARABOLA, _BUDGETS_FOR_A_LAW = 3, 3
# Of a parabola over the best size tried. More comes from a run that diverged, or from noise.
_MOST_GAIN = 0.01
_LEVELS = (5, 95)


class Point(NamedTuple):
    """One run."""

    budget: object  # The same for runs of one length.
    flops: float
    size: float  # Forward FLOPs per byte, since hash tables make parameters say little.
    bpb: float


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # Of a 90% interval. None if no run is left over to tell the noise from.
    high: float | None = None

    @classmethod
    def of(cls, value: float, resampled: Sequence[float] | np.ndarray) -> "Estimate":
        return cls(float(value), *(np.percentile(resampled, _LEVELS).tolist() if len(resampled) else ()))


class Law(NamedTuple):
    """bpb = floor + excess · (FLOPs / reference) ^ -exponent"""

    floor: float
    excess: float
    exponent: float
    reference: float

    def __call__(self, flops: float) -> float:
        return float(self.floor + self.excess * (flops / self.reference) ** -self.exponent)


class Optimum(NamedTuple):
    flops: float
    size: float
    bpb: float
    is_at_edge: bool  # Whether a smaller or a larger size than any that was tried may be better.
    is_fitted: bool = False  # If not, it is the best that was measured.


class Fit(NamedTuple):
    optima: list[Optimum]  # By rising FLOPs.
    law: Law | None


@dataclass(frozen=True)
class Scaling:
    """Of one family of models, which differ in size and budget only."""

    fit: Fit
    resampled: list[Fit]
    laws: list[Law]  # Resampled too.
    budgets: list[object]  # Of the optima.

    def of_optimum(self, index: int, name: str) -> Estimate:
        return Estimate.of(
            getattr(self.fit.optima[index], name),
            [getattr(each.optima[index], name) for each in self.resampled],
        )

    def of_law(self, name: str) -> Estimate:
        return Estimate.of(getattr(self.fit.law, name), [getattr(each, name) for each in self.laws])

    def predicted(self, flops: float) -> Estimate:
        assert self.fit.law
        return Estimate.of(self.fit.law(flops), [each(flops) for each in self.laws])


def scaling_of(points: Sequence[Point], seed: int = 0) -> Scaling:
    by_budget = defaultdict(list)
    for point in points:
        by_budget[point.budget].append(point)
    groups = sorted(by_budget.values(), key=lambda group: group[0].flops)
    curves = [_Curve(group) for group in groups]
    scores = [np.array([each.bpb for each in group]) for group in groups]
    fit = _fit(curves, scores)
    rng, left_over = np.random.default_rng(seed), len(points) - sum(each.parameters for each in curves)

    def resampled(expected: list[np.ndarray], left_over: int, with_law: bool) -> list[Fit]:
        """`expected` is what the runs would have scored without noise."""
        residuals, found = np.concatenate(scores) - np.concatenate(expected), []
        for _ in range(_RESAMPLES if left_over > 0 else 0):
            # A fit shrinks its residuals, and few of them say little of the noise's size. So that size is drawn too.
            scale = np.sqrt(len(points) / rng.chisquare(left_over))
            noise = (
                scale * rng.choice(residuals, len(own)) * rng.choice([-1, 1], len(own)) for own in expected
            )
            found.append(_fit(curves, [*map(np.add, expected, noise)], with_law))
        return found

    smoothed, of_law = [curve.smoothed(own) for curve, own in zip(curves, scores, strict=True)], []
    if law := fit.law:
        on_the_law = [
            own + law(best.flops) - best.bpb for own, best in zip(smoothed, fit.optima, strict=True)
        ]
        of_law = resampled(on_the_law, left_over + len(curves) - _BUDGETS_FOR_A_LAW, with_law=True)
    # What was measured leans on the law only if nothing else tells the noise.
    of_optima = resampled(smoothed, left_over, with_law=False) or of_law
    return Scaling(
        fit, of_optima, [each.law for each in of_law if each.law], [group[0].budget for group in groups]
    )


class _Curve:
    """The runs of one budget. Three sizes or more get a parabola in the logarithm of the size, and fewer a mean each."""

    def __init__(self, points: Sequence[Point]) -> None:
        self.flops = float(np.mean([each.flops for each in points]))
        self.sizes, which = np.unique(np.log([each.size for each in points]), return_inverse=True)
        self.is_parabola = len(self.sizes) >= _SIZES_FOR_A_PARABOLA
        self._centred = self.sizes - self.sizes.mean()
        self._by_size = np.vander(self._centred, 3) if self.is_parabola else np.eye(len(self.sizes))
        self._by_run, self.parameters = self._by_size[which], self._by_size.shape[1]
        self._solver, self._means = map(np.linalg.pinv, (self._by_run, np.eye(len(self.sizes))[which]))

    def smoothed(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(self._by_run @ self._solver @ scores)

    def optimum(self, scores: np.ndarray) -> Optimum:
        weights, means = self._solver @ scores, self._means @ scores
        if self.is_parabola and weights[0] > 0:
            score = float(np.polyval(weights, lowest := -weights[1] / 2 / weights[0]))
            if self._centred[0] < lowest < self._centred[-1] and score > means.min() * (1 - _MOST_GAIN):
                return Optimum(self.flops, float(np.exp(lowest + self.sizes.mean())), score, False, True)
        best = int(means.argmin())
        is_at_edge = len(means) > 1 and best in (0, len(means) - 1)
        return Optimum(self.flops, float(np.exp(self.sizes[best])), float(means[best]), is_at_edge)


def _fit(curves: Sequence[_Curve], scores: Sequence[np.ndarray], with_law: bool = True) -> Fit:
    optima = [curve.optimum(own) for curve, own in zip(curves, scores, strict=True)]
    has_law = with_law and len({f"{each.flops:.2g}" for each in optima}) >= _BUDGETS_FOR_A_LAW
    return Fit(
        optima,
        _law(np.array([each.flops for each in optima]), np.array([each.bpb for each in optima]))
        if has_law
        else None,
    )


def _law(flops: np.ndarray, scores: np.ndarray) -> Law:
    """For a given exponent, the other two are linear, and neither may be negative."""
    reference = float(f"{flops.min():.1g}")

    def solved(log_exponent: float) -> tuple[np.ndarray, float]:
        weights, error = nnls(
            np.stack([np.ones(len(flops)), (flops / reference) ** -np.exp(log_exponent)], 1), scores
        )
        return weights, error

    best = minimize_scalar(lambda each: solved(each)[1] ** 2, bounds=np.log(_EXPONENTS), method="bounded").x
    floor, excess = solved(best)[0].tolist()
    return Law(floor, excess, float(np.exp(best)), reference)


def gaps(first: Scaling, second: Scaling) -> tuple[float, float, Estimate, Estimate, Estimate] | None:
    """`first` less `second`: the least and the most FLOPs that both have, the gap at each, and its change."""
    shared = [budget for budget in first.budgets if budget in second.budgets]
    if len(shared) < 2:
        return None
    places = [(first.budgets.index(each), second.budgets.index(each)) for each in (shared[0], shared[-1])]

    def between(one: Fit, other: Fit) -> list[float]:
        early, late = (one.optima[a].bpb - other.optima[b].bpb for a, b in places)
        return [early, late, late - early]

    resampled = np.reshape(
        [between(*pair) for pair in zip(first.resampled, second.resampled, strict=False)], (-1, 3)
    )
    early, late, change = map(Estimate.of, between(first.fit, second.fit), resampled.T)
    return first.fit.optima[places[0][0]].flops, first.fit.optima[places[1][0]].flops, early, late, change
