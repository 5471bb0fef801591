"""Reads formulas over metrics, such as `val/loss - train/loss`. Python parses them, but never runs them."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pooldeck_server.core.errors import Refused
from pooldeck_server.tracking.runs.descriptions import number_in
from pooldeck_server.tracking.series.samples import Floats

FORMULA_CHARS = 500
NAMES = 10

# Names may contain `/` and `-`, so dividing or subtracting two of them needs spaces.
_WORD = re.compile(r'"([^"]+)"|`([^`]+)`|(\d[\d.]*e[+-]\d+\b|[\w.]+(?:[/@:-][\w.]+)*)(\s*\()?')
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
}
_FUNCTIONS: dict[str, np.ufunc] = {"abs": np.abs, "exp": np.exp, "log": np.log, "log2": np.log2, "log10": np.log10}
_FUNCTIONS |= {"sqrt": np.sqrt, "min": np.minimum, "max": np.maximum}
_HELP = f"Use + - * / ^, brackets and {', '.join(_FUNCTIONS)}. A name with other characters needs quotes."


@dataclass(frozen=True)
class Formula:
    names: list[str]
    tree: ast.expr

    @classmethod
    def of_metric(cls, name: str) -> "Formula":
        return cls([name], ast.Name("_0"))

    def evaluate(self, values: Mapping[str, Floats]) -> Floats:
        with np.errstate(all="ignore"):
            return _value(self.tree, {f"_{place}": values[name] for place, name in enumerate(self.names)})


def parse(text: str) -> Formula:
    names: list[str] = []

    def replace(word: re.Match[str]) -> str:
        if word[4] or (word[3] and re.fullmatch(r"[\d.]+([/-][\d.]+)+", word[3])):
            return word[0].lower()
        if word[3] and word[3][0] in "0123456789." and (number := number_in(word[3])) is not None:
            return repr(number)
        names.extend({word[1] or word[2] or word[3]}.difference(names))
        return f"_{names.index(word[1] or word[2] or word[3])}"

    try:
        formula = Formula(names, ast.parse(_WORD.sub(replace, text.strip()).replace("^", "**"), mode="eval").body)
        formula.evaluate(dict.fromkeys(names, np.ones(1)))
    except (SyntaxError, ValueError, LookupError, RecursionError, OverflowError):
        raise Refused(f"{text[:80]!r} is neither a metric of these runs nor a formula. {_HELP}") from None
    if not 0 < len(names) <= NAMES:
        raise Refused(f"A formula has 1 to {NAMES} metrics.")
    return formula


def _value(node: ast.expr, values: Mapping[str, Floats]) -> Any:
    match node:
        case ast.Name(name):
            return values[name]
        case ast.Constant(int() | float() as number):
            return np.float64(number)
        case ast.UnaryOp(operator, operand):
            return _OPERATORS[type(operator)](_value(operand, values))
        case ast.BinOp(left, operator, right):
            return _OPERATORS[type(operator)](_value(left, values), _value(right, values))
        case ast.Call(ast.Name(name), arguments, []) if len(arguments) == _FUNCTIONS[name].nin:
            return _FUNCTIONS[name](*(_value(argument, values) for argument in arguments))
    raise ValueError
