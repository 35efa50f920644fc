"""`--where` expressions. They are parsed into functions of a configuration, and never passed to `eval`."""

import ast
import itertools
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from sweeps.errors import InputError

MAX_EXPRESSION_LENGTH = 1_000
MAX_DEPTH = 100
MAX_POWER_BITS = 1_024

Evaluator = Callable[[Mapping[str, Any]], Any]


def _compute_power(base: float, exponent: float) -> float:
    if isinstance(base, int) and isinstance(exponent, int) and 0 <= exponent * base.bit_length() <= MAX_POWER_BITS:
        return base**exponent
    return math.pow(base, exponent)  # raises OverflowError at once, and gives no complex number


_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _compute_power,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.eq, ast.IsNot: operator.ne,
    ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs, "min": min, "max": max, "len": len, "sum": math.fsum,
    "sqrt": math.sqrt, "exp": math.exp, "log": math.log, "log2": math.log2, "log10": math.log10,
}  # fmt: skip
_YAML_CONSTANTS = {"true": True, "false": False, "null": None}


class Constraint:
    """A condition on a configuration. Each operand of its outermost `and` holds if it reads an inactive parameter.

    Args:
        expression: A Python expression, restricted to the operators and functions in this module.
        parameter_names: The names that it may contain. They need not be identifiers, as `model.hidden-size` is not.

    Attributes:
        names: Those that the expression contains, whether or not they are in `parameter_names`.
    """

    def __init__(self, expression: str, parameter_names: Collection[str]) -> None:
        self.expression = expression
        self.names: set[str] = set()
        self._names_by_identifier: dict[str, str] = {}
        if len(expression) > MAX_EXPRESSION_LENGTH:
            raise self._make_error(f"is longer than {MAX_EXPRESSION_LENGTH:,} characters. Split it into several")
        try:
            tree = ast.parse(self._replace_names(parameter_names).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._make_error("is not an expression. Write one such as 'a + b <= 1' or 'a == 2'") from None
        clauses = tree.values if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And) else [tree]
        self._clauses = [self._compile_node(clause, 0) for clause in clauses]

    def is_satisfied(self, params: Mapping[str, Any], *, checks_types: bool = False) -> bool:
        """An error, such as a division by zero, is a violation. With `checks_types`, a TypeError raises InputError."""
        for clause in self._clauses:
            try:
                if not isinstance(result := clause(params), bool):
                    raise TypeError(f"the result is {result!r:.40}, not true or false")
                if not result:
                    return False
            except KeyError:
                continue
            except (TypeError, ValueError, ArithmeticError, IndexError) as error:
                if checks_types and isinstance(error, TypeError):
                    values = ", ".join(f"{name}={params[name]!r:.40}" for name in sorted(self.names & params.keys()))
                    raise self._make_error(f"cannot be evaluated for {values}: {error}. Correct it") from None
                return False
        return True

    def _make_error(self, problem: str) -> InputError:
        return InputError(f"The constraint {self.expression!r:.100} {problem}.")

    def _replace_names(self, parameter_names: Collection[str]) -> str:
        """Give each parameter an identifier, outside string literals."""

        def replace_name(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0]
            self._names_by_identifier[identifier := f"_parameter_{match.start()}"] = match[1]
            return identifier

        names = "|".join(map(re.escape, sorted(parameter_names, key=len, reverse=True)))
        return re.sub(rf"""'[^']*'|"[^"]*"|(?<![\w.])({names})(?![\w.(])""", replace_name, self.expression)

    def _compile_node(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise self._make_error(f"has more than {MAX_DEPTH} nested operations. Simplify it")

        def compile_all(*children: ast.expr) -> list[Evaluator]:
            return [self._compile_node(child, depth + 1) for child in children]

        def compile_call(function: Callable[..., Any], *children: ast.expr) -> Evaluator:
            operands = compile_all(*children)
            return lambda params: function(*[operand(params) for operand in operands])

        match node:
            case ast.Constant(value) if isinstance(value, int | float | str | None):
                return lambda _: value
            case ast.Name(name) if name in _YAML_CONSTANTS:
                return lambda _: _YAML_CONSTANTS[name]
            case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
                self.names.add(name := self._names_by_identifier.get(text, text))
                return operator.itemgetter(name)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return compile_call(lambda *values: list(values), *items)
            case ast.Subscript(sequence, index):
                return compile_call(operator.getitem, sequence, index)
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return compile_call(_FUNCTIONS[name], *arguments)
            case ast.UnaryOp(ast.Not(), operand):
                return compile_call(operator.not_, operand)
            case ast.UnaryOp(operation, operand) if type(operation) in _ARITHMETIC:
                return compile_call(_ARITHMETIC[type(operation)], operand)
            case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
                return compile_call(lambda *values: _apply_arithmetic(operation, *values), left, right)
            case ast.Compare(left, operations, others):
                return compile_call(lambda *values: _apply_comparisons(operations, values), left, *others)
            case ast.BoolOp(operation, children):
                combine, operands = all if isinstance(operation, ast.And) else any, compile_all(*children)
                return lambda params: combine(operand(params) for operand in operands)
            case ast.IfExp(test, body, orelse):
                condition, first, second = compile_all(test, body, orelse)
                return lambda params: first(params) if condition(params) else second(params)
        raise self._make_error(
            "has unsupported syntax. Use parameters, constants, lists, + - * / // % **, comparisons, and, or, not, "
            f"and the functions {', '.join(_FUNCTIONS)}"
        )


def _apply_arithmetic(operation: ast.AST, left: Any, right: Any) -> Any:
    if not isinstance(left, int | float) or not isinstance(right, int | float):  # 'a' * 10**12 would exhaust memory
        raise TypeError("arithmetic needs numbers")
    return _ARITHMETIC[type(operation)](left, right)


def _apply_comparisons(operations: list[ast.cmpop], values: tuple[Any, ...]) -> bool:
    """Floats are rounded to 12 digits, so that 0.1 + 0.2 <= 0.3 holds."""
    rounded = [float(f"{value:.12g}") if isinstance(value, float) else value for value in values]
    pairs = zip(operations, itertools.pairwise(rounded), strict=True)
    return all(_COMPARISONS[type(operation)](*pair) for operation, pair in pairs)
