"""Maps each of W&B's distributions onto one that Optuna's samplers have, and their draws back to values."""

import bisect
import functools
import itertools
import math
from statistics import NormalDist
from typing import Any

import numpy as np

from pooldeck.protocol.sweeps import Config, Parameter

# A quantile of exactly 0 or 1 would be infinite.
_MARGIN = 1e-6


def space_of(config: Config) -> dict[str, Any]:
    return {one.name: _distribution(one) for one in config.parameters}


def _distribution(parameter: Parameter) -> Any:
    from optuna import distributions

    kind, numbers = parameter.distribution, parameter.numbers
    if not (kind or parameter.probabilities):
        return distributions.CategoricalDistribution(range(len(parameter.values)))
    if kind == "int_uniform":
        return distributions.IntDistribution(int(numbers["min"]), int(numbers["max"]))
    if "min" in numbers:
        return distributions.FloatDistribution(numbers["min"], numbers["max"], log=kind.endswith("_values"))
    return distributions.FloatDistribution(_MARGIN, 1 - _MARGIN)


def value_of(parameter: Parameter, drawn: Any) -> Any:
    if chances := parameter.probabilities:
        return parameter.values[bisect.bisect(list(itertools.accumulate(chances)), drawn * sum(chances))]
    if not parameter.distribution:
        return parameter.values[drawn]
    kind, numbers, value = parameter.distribution.removeprefix("q_"), parameter.numbers, drawn
    if kind.endswith("normal"):
        value = NormalDist(numbers["mu"], numbers["sigma"]).inv_cdf(drawn)
    elif kind == "beta":
        value = float(np.quantile(_beta_sample(numbers["a"], numbers["b"]), drawn))
    if kind in ("log_normal", "log_uniform", "inv_log_uniform"):
        value = math.exp(-value if kind == "inv_log_uniform" else value)
    if (q := numbers.get("q")) is None:
        return value
    return round(value / q) * q if isinstance(q, int) else float(f"{round(value / q) * q:.12g}")


@functools.lru_cache(maxsize=16)
def _beta_sample(a: float, b: float) -> Any:
    """Return a sample that stands in for the quantile function, which only SciPy has."""
    return np.sort(np.random.default_rng(0).beta(a, b, 50_000))


def grid_point(config: Config, number: int) -> dict[str, Any]:
    """Return the values of a grid's trial, in the file's order. The last parameter changes fastest."""
    values = {}
    for parameter in reversed(config.parameters):
        number, place = divmod(number, len(choices := parameter.grid()))
        values[parameter.name] = choices[place]
    return dict(reversed(values.items()))


def drawn_for(parameter: Parameter, value: Any) -> Any:
    """Return the draw that gives a grid's value."""
    if parameter.distribution:
        return min(value, parameter.numbers["max"])
    place, chances = parameter.values.index(value), parameter.probabilities
    return (
        min(max((sum(chances[:place]) + chances[place] / 2) / sum(chances), _MARGIN), 1 - _MARGIN) if chances else place
    )
