"""Checks a sweep's configuration, which has the keys of W&B's sweep files, and builds its trials' commands."""

import difflib
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Dict, Iterator, List, Mapping, NoReturn, Optional, Sequence, Tuple

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits

# A trial finds its parameters here, as JSON.
PARAMS_VARIABLE = "POOLDECK_SWEEP_PARAMS"
METHODS = ("grid", "random", "bayes")
MAX_TRIALS = 100_000
MAX_PARALLEL, DEFAULT_PARALLEL = 1000, 8
PARAMETERS, VALUES = 200, 10_000

_BOUNDS: Dict[str, Optional[float]] = {"min": None, "max": None}
# These are each distribution's numbers, with their defaults. Those that start with `q_` also take `q`.
DISTRIBUTIONS: Dict[str, Dict[str, Any]] = {
    **dict.fromkeys(("uniform", "log_uniform", "log_uniform_values"), _BOUNDS),
    **dict.fromkeys(("normal", "log_normal"), {"mu": 0, "sigma": 1}),  # noqa: RUF024 (they are never changed)
    "beta": {"a": 1, "b": 1},
}
DISTRIBUTIONS.update({f"q_{name}": {**numbers, "q": 1} for name, numbers in DISTRIBUTIONS.items()})
DISTRIBUTIONS.update(dict.fromkeys(("int_uniform", "inv_log_uniform", "inv_log_uniform_values"), _BOUNDS))
_LISTED = ("constant", "categorical", "categorical_w_probabilities")
_TOP_KEYS = (
    "program",
    "command",
    "method",
    "metric",
    "parameters",
    "run_cap",
    "early_terminate",
    "name",
    "description",
    "project",
)
_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_VARIABLE = re.compile(r"\$\{envvar:([A-Za-z_]\w*)\}")
_PARAMS_FILE = ".sweep-params.json"

Path = Tuple[Any, ...]


class BadSweep(PooldeckError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, path))}: {problem}" if path else problem)
        self.path = path


@dataclass(frozen=True)
class Parameter:
    path: Tuple[str, ...]
    # This is empty for a parameter that lists its values.
    distribution: str = ""
    numbers: Dict[str, float] = field(default_factory=dict)
    values: List[Any] = field(default_factory=list)
    probabilities: List[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def grid(self) -> Sequence[Any]:
        """Return all its values, or none if there are too many to list."""
        low, high, q = (self.numbers.get(name, 1) for name in ("min", "max", "q"))
        if self.distribution == "int_uniform" and high - low < MAX_TRIALS:
            return range(int(low), int(high) + 1)
        if self.distribution == "q_uniform" and (high - low) / q < MAX_TRIALS:
            return [
                type(q)(f"{low + q * at:.12g}") if type(low) is int else round(low + q * at, 12)
                for at in range(int((high - low) / q + 1e-9) + 1)
            ]
        return self.values


@dataclass(frozen=True)
class Pruning:
    # A trial is judged after this many values of its metric, and again at each multiple by `eta`.
    first: int
    eta: int
    rungs: int

    @property
    def steps(self) -> List[int]:
        return [self.first * self.eta**rung for rung in range(self.rungs)]


class Config:
    """Raises BadSweep for what cannot run. `ignored` has the keys that have no effect here."""

    def __init__(self, given: Any) -> None:
        self.ignored: List[Path] = []
        top = self._mapping(given, (), _TOP_KEYS)
        if "method" not in top and (outer := [key for key, inner in top.items() if _has_method(inner)]):
            raise BadSweep((outer[0],), "the sweep's keys must be at the top of the file. Remove this line.")
        self.name, self.description, self.flow = (str(top.get(key) or "") for key in ("name", "description", "project"))
        self.method = _choice(top.get("method"), ("method",), METHODS)
        self.run_cap = _whole(top["run_cap"], ("run_cap",), 1, MAX_TRIALS) if top.get("run_cap") is not None else None
        self._read_metric(top.get("metric"))
        self.parameters: List[Parameter] = []
        self._read_parameters(top.get("parameters"), ("parameters",), ())
        self.pruning = self._read_pruning(top["early_terminate"]) if top.get("early_terminate") else None
        if not self.metric and (self.pruning or self.method == "bayes"):
            raise BadSweep(("metric",), "bayes and early_terminate need a metric. Give its `name` and `goal`.")
        self.program, self.command = str(top.get("program") or ""), top.get("command") or _DEFAULT_COMMAND
        self._check_command()
        self.grid_size = math.prod(len(one.grid()) for one in self.parameters) if self.method == "grid" else None
        if self.grid_size and min(self.grid_size, self.run_cap or math.inf) > MAX_TRIALS:
            raise BadSweep(("method",), f"the grid has over {MAX_TRIALS:,} points. Use random, or set `run_cap`.")

    def _mapping(self, given: Any, path: Path, known: Sequence[str]) -> Dict[str, Any]:
        if not isinstance(given, dict):
            raise BadSweep(path, f"expected keys such as {', '.join(known[:3])}.")
        found = {str(key).strip().lower(): value for key, value in given.items()}
        for key in (key for key in found if key not in known):
            # A misspelt limit must not leave a sweep without one.
            if close := difflib.get_close_matches(key, [one for one in known if one not in found], 1, 0.8):
                raise BadSweep((*path, key), f"there is no such key. Did you mean `{close[0]}`?")
            self.ignored.append((*path, key))
        return found

    def _read_metric(self, given: Any) -> None:
        metric = self._mapping(given, ("metric",), ("name", "goal", "target")) if given else {}
        self.metric = str(metric.get("name") or "")
        if given and not 0 < len(self.metric) <= limits.METRIC_NAME_CHARS:
            raise BadSweep(("metric",), "give the `name` that the script logs.")
        goal = _choice(
            metric.get("goal", "minimize"), ("metric", "goal"), ("minimize", "maximize", "minimise", "maximise")
        )
        # Multiplied by this, a lower value is always the better one.
        self.sign = 1 if goal.startswith("min") else -1
        self.target = None if metric.get("target") is None else _number(metric["target"], ("metric", "target"))

    def _read_parameters(self, given: Any, path: Path, names: Tuple[str, ...]) -> None:
        if not isinstance(given, dict) or not given or len(names) > limits.NESTING // 2:
            raise BadSweep(path, "give at least one parameter, such as `lr: {values: [0.1, 0.01]}`.")
        for name, own in given.items():
            if not isinstance(own, dict):
                raise BadSweep((*path, name), "write `value: …`, `values: […]`, or `min` and `max` below the name.")
            lowered = {str(key).lower(): value for key, value in own.items()}
            if "parameters" in lowered:
                self._read_parameters(lowered["parameters"], (*path, name, "parameters"), (*names, str(name)))
            else:
                self.parameters.append(self._parameter(lowered, (*path, name), (*names, str(name))))
            if len({one.name for one in self.parameters}) < len(self.parameters) or len(self.parameters) > PARAMETERS:
                raise BadSweep((*path, name), f"a sweep has up to {PARAMETERS} parameters, each with its own name.")

    def _parameter(self, own: Dict[str, Any], path: Path, names: Tuple[str, ...]) -> Parameter:
        kind = (
            _choice(own["distribution"], (*path, "distribution"), [*DISTRIBUTIONS, *_LISTED])
            if "distribution" in own
            else ""
        )
        if kind in _LISTED or (not kind and own.keys() & {"value", "values"}):
            self._mapping(own, path, ("value", "values", "probabilities", "distribution"))
            return _listed(own, path, names)
        if not kind and not own.keys() >= {"min", "max"}:
            raise BadSweep(path, "give `value`, `values`, or `min` and `max`.")
        if not kind:
            kind = "int_uniform" if all(type(_number(own[end], (*path, end))) is int for end in _BOUNDS) else "uniform"
        self._mapping(own, path, [*DISTRIBUTIONS[kind], "distribution"])
        numbers = {key: _number(own.get(key, default), (*path, key)) for key, default in DISTRIBUTIONS[kind].items()}
        _check_numbers(kind, numbers, path)
        parameter = Parameter(names, kind, numbers)
        if self.method == "grid" and not parameter.grid():
            raise BadSweep(path, "a grid cannot list all its values. Give `values`, or use `method: random`.")
        return parameter

    def _read_pruning(self, given: Any) -> Pruning:
        path = ("early_terminate",)
        own = self._mapping(given, path, ("type", "min_iter", "max_iter", "s", "eta"))
        _choice(own.get("type"), (*path, "type"), ("hyperband",))
        eta = _whole(own.get("eta", 3), (*path, "eta"), 2, 100)
        if "min_iter" in own and not own.keys() >= {"max_iter", "s"}:
            return Pruning(_whole(own["min_iter"], (*path, "min_iter"), 1, 10**9), eta, 30)
        if not own.keys() >= {"max_iter", "s"}:
            raise BadSweep(path, "give `min_iter`, or `max_iter` with `s`.")
        most = _whole(own["max_iter"], (*path, "max_iter"), eta, 10**9)
        rungs = max(rung for rung in range(1, _whole(own["s"], (*path, "s"), 1, 100) + 1) if most >= eta**rung)
        return Pruning(most // eta**rungs, eta, rungs)

    def _check_command(self) -> None:
        if not isinstance(self.command, list) or any(isinstance(word, (dict, list)) for word in self.command):
            raise BadSweep(("command",), "write it as a list, with one word on each line.")
        self.command = [str(word) for word in self.command]
        macros = self._macros({})
        for place, word in enumerate(self.command):
            if re.fullmatch(r"\$\{[^}]*\}", word) and word[2:-1] not in macros and not _VARIABLE.fullmatch(word):
                raise BadSweep(
                    ("command", place), f"there is no macro {word}. There are {', '.join(macros)} and envvar."
                )
        if "${program}" in self.command and not self.program:
            raise BadSweep(("program",), "name the script, as in `program: train.py`.")

    def _macros(self, params: Mapping[str, Any]) -> Dict[str, List[str]]:
        pairs = [f"{name}={value}" for name, value in params.items()]
        flags = (name if value is True else f"{name}={value}" for name, value in params.items() if value is not False)
        return {
            "env": ["/usr/bin/env"],
            "interpreter": ["python"],
            "program": [self.program],
            "args": [f"--{pair}" for pair in pairs],
            "args_no_hyphens": pairs,
            "args_no_equals": [word for name, value in params.items() for word in (f"--{name}", str(value))],
            "args_no_boolean_flags": [f"--{flag}" for flag in flags],
            "args_append_hydra": [f"+{pair}" for pair in pairs],
            "args_override_hydra": [f"++{pair}" for pair in pairs],
            "args_json": [json.dumps(params)],
            "args_json_file": [_PARAMS_FILE],
        }

    def variable_names(self) -> Iterator[str]:
        return (name for word in self.command for name in _VARIABLE.findall(word))

    def command_for(self, params: Mapping[str, Any], variables: Mapping[str, str]) -> List[str]:
        macros, words = {f"${{{name}}}": own for name, own in self._macros(params).items()}, []
        for word in self.command:
            words += macros.get(word, [_VARIABLE.sub(lambda found: variables.get(found[1], found[0]), word)])
        # `env` does nothing before a program, and would hide which program that is.
        words = (
            words[1:] if words[:1] == macros["${env}"] and re.fullmatch(r"[^-=][^=]*", "".join(words[1:2])) else words
        )
        if "${args_json_file}" in self.command:
            return ["sh", "-c", f'printf %s "${PARAMS_VARIABLE}" > {_PARAMS_FILE} && exec "$@"', "sh", *words]
        return words

    def nested(self, values: Mapping[str, Any]) -> Dict[str, Any]:
        """Turn values by dotted name into parameters that nest as they do in the file."""
        params: Dict[str, Any] = {}
        for parameter in self.parameters:
            inner = params
            for name in parameter.path[:-1]:
                inner = inner.setdefault(name, {})
            inner[parameter.path[-1]] = values[parameter.name]
        return params


def _has_method(given: Any) -> bool:
    return isinstance(given, dict) and "method" in given


def _listed(own: Dict[str, Any], path: Path, names: Tuple[str, ...]) -> Parameter:
    values = [own["value"]] if "value" in own else own.get("values")
    if not isinstance(values, list) or not 0 < len(values) <= VALUES:
        raise BadSweep((*path, "values"), f"give a list of 1 to {VALUES:,} values, such as [0.1, 0.01].")
    given = own.get("probabilities") or []
    chances = [_number(one, (*path, "probabilities")) for one in (given if isinstance(given, list) else [None])]
    if chances and (len(chances) != len(values) or min(chances) < 0 or abs(sum(chances) - 1) > 0.02):
        raise BadSweep((*path, "probabilities"), "give one for each value, with a sum of 1.")
    return Parameter(names, values=values, probabilities=chances)


def _check_numbers(kind: str, numbers: Dict[str, float], path: Path) -> None:
    def refuse(key: str, problem: str) -> NoReturn:
        raise BadSweep((*path, key), problem)

    for key in ("q", "sigma", "a", "b", *(_BOUNDS if kind.endswith("_values") else ())):
        if numbers.get(key, 1) <= 0:
            refuse(key, "it must be above 0.")
    if numbers.get("min", 0) > numbers.get("max", 0):
        refuse("min", "it is above `max`.")
    if kind == "int_uniform" and any(number % 1 or abs(number) > limits.INTEGER for number in numbers.values()):
        refuse("min", "int_uniform needs whole numbers.")
    if kind.endswith("log_uniform") and max(abs(numbers["min"]), abs(numbers["max"])) > 100:
        refuse("max", f"{kind} takes exponents of e. For the values themselves, use {kind}_values.")
    if kind.endswith("log_normal") and abs(numbers["mu"]) + 6 * numbers["sigma"] > 600:
        refuse("mu", "its values would overflow.")


def _choice(given: Any, path: Path, choices: Sequence[str]) -> str:
    if (word := str(given).strip().lower()) not in choices:
        raise BadSweep(path, f"use one of {', '.join(choices)}.")
    return word


def _number(given: Any, path: Path) -> float:
    try:
        number = int(given) if re.fullmatch(r"\s*[+-]?\d{1,30}\s*", str(given)) else float(given)
        if not isinstance(given, bool) and abs(number) < 1e150:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadSweep(path, "it is missing." if given is None else f"{given!r:.40} is no number.")


def _whole(given: Any, path: Path, low: int, high: int) -> int:
    if (number := _number(given, path)) % 1 or not low <= number <= high:
        raise BadSweep(path, f"give a whole number from {low} to {high:,}.")
    return int(number)
