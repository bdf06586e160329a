"""The parser of expressions. It evaluates nothing, and reserves no name."""

import difflib
import numbers
import re
import reprlib
import sys
from collections.abc import Mapping
from typing import NoReturn

from identax.symbolic.evaluation import ARGUMENT_COUNTS, FUNCTIONS
from identax.symbolic.graph import Graph

# Size limits of one expression. Published models with hundreds of states are far below them.
MAX_CHARACTERS, MAX_NESTING_DEPTH = 200_000, 100
# Size limits of a literal, which is stored as an exact fraction. They exceed the range of float64.
MAX_LITERAL_LENGTH, MAX_LITERAL_EXPONENT = 100, 400

NAME_PATTERN = r"[^\W\d]\w*"
_TOKEN = re.compile(
    rf"(?P<number>([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?)|(?P<name>{NAME_PATTERN})|\*\*|[<>=!]=|\S"
)
# The operation of each comparison, and whether its operands are swapped.
_COMPARISONS = {">": ("gt", False), ">=": ("ge", False), "<": ("gt", True), "<=": ("ge", True)}
# `not` is an operator only before an operand. Elsewhere it is a name, as `and` and `or` are.
_NEGATION = re.compile(r"not\b\s*[\w(.]")
_ALIASES = {"ln": "log", "minimum": "min", "maximum": "max"} | {
    "arc" + name[1:]: name for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
}
# An argument list that starts as in x(t) or x(t - tau). The group is the character after t.
_TIME_ARGUMENT = re.compile(r"\([\s(]*t\s*([-+−)])")
_DELAY_FUNCTIONS = ("delay", "delayed", "lag", "past")
# Unsupported functions that usually take t - t0, and do not denote a delayed signal.
_STEP_FUNCTIONS = ("heaviside", "step", "unitstep", "pulse", "ramp", "dirac")


def parse_expression(
    graph: Graph,
    text: object,
    description: str,
    forbidden_names: Mapping[str, str] | None = None,
) -> int:
    """Add the expression of a string or a number to `graph`, and return its node index.

    Args:
        graph: Receives the expression.
        text: Arithmetic and logic on names, numbers and functions. `^` and `**` both mean a power.
        description: Identifies the text in an error message, such as "the equation of x".
        forbidden_names: Names that must not appear, each with the reason.
    """
    if getattr(text, "shape", None) == ():
        text = text.item()  # pyright: ignore[reportAttributeAccessIssue]
    # A comparison, since `math.isfinite` overflows on a very large integer.
    if isinstance(text, numbers.Real) and -sys.float_info.max <= text <= sys.float_info.max:  # pyright: ignore[reportOperatorIssue]
        return graph.parse_literal(repr(float(text)))
    if not isinstance(text, str):
        raise TypeError(f"{description} must be text or a finite number, not {reprlib.repr(text)}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"{description} is too long: {len(text):,} characters, of at most {MAX_CHARACTERS:,}"
        )
    return _Parser(graph, text, description, forbidden_names or {}).parse_text()


def _format_excerpt(text: str, offset: int, *, before: int = 60, after: int = 30) -> str:
    """Return the characters around `offset`, above a line with a caret at `offset`."""
    start = max(0, offset - before)
    excerpt = re.sub(r"\s", " ", text[start : offset + after])
    return f"    {excerpt}\n    {' ' * (offset - start)}^"


class _Parser:
    """A recursive-descent parser, with one method for each precedence level.

    `token` is the lookahead token, or "" at the end of the text, and `offset` is its index there.
    """

    def __init__(
        self, graph: Graph, text: str, description: str, forbidden_names: Mapping[str, str]
    ) -> None:
        self.graph, self.text = graph, text
        self.description, self.forbidden_names = description, forbidden_names
        self.tokens = _TOKEN.finditer(text)
        self.depth = 0
        self.token = ""
        self.consume_token()

    def consume_token(self) -> str:
        """Return the current token, and advance to the next."""
        consumed, match = self.token, next(self.tokens, None)
        self.token, self.token_kind = (match[0], match.lastgroup) if match else ("", None)
        self.offset = match.start() if match else len(self.text)
        return consumed

    def raise_error(self, message: str, offset: int | None = None) -> NoReturn:
        offset = self.offset if offset is None else offset
        excerpt = _format_excerpt(self.text, offset)
        raise ValueError(f"{self.description}, at character {offset + 1}: {message}\n{excerpt}")

    def raise_syntax_error(self, expected: str) -> NoReturn:
        actual = reprlib.repr(self.token) if self.token else "the end"
        self.raise_error(f"syntax error: expected {expected}, but found {actual}")

    def consume_terminator(self, terminator: str) -> None:
        if self.token in ("==", "!=", "="):
            self.raise_error("a test of equality is not supported; compare with <, <=, > or >=")
        if self.token in ("&", "|"):
            self.raise_error(f"write {'and' if self.token == '&' else 'or'} for {self.token}")
        if self.token != terminator:
            alternative = f" or {terminator!r}" if terminator else ""
            self.raise_syntax_error(f"an operator such as *{alternative}")
        self.consume_token()

    def parse_text(self) -> int:
        result = self.parse_logic()
        self.consume_terminator("")
        return result

    def parse_logic(self) -> int:
        """Parse a disjunction of conjunctions. Any nonzero value is true."""
        alternatives = [[self.parse_comparison()]]
        while self.token in ("and", "or"):
            if self.consume_token() == "or":
                alternatives.append([])
            alternatives[-1].append(self.parse_comparison())
        terms = [self.join_conditions(conditions, "mul") for conditions in alternatives]
        return self.join_conditions(terms, "add")

    def join_conditions(self, conditions: list[int], operation: str) -> int:
        """Return whether all conditions are true, for "mul", or whether any is, for "add"."""
        if len(conditions) == 1:
            return conditions[0]
        graph = self.graph
        truths = [graph.apply("where", x, graph.one, graph.zero) for x in conditions]
        return graph.apply("where", graph.reduce_balanced(truths, operation), graph.one, graph.zero)

    def parse_comparison(self) -> int:
        """Parse a sum or a chain of comparisons, with any `not` before it."""
        negation_count = 0
        while _NEGATION.match(self.text, self.offset):
            self.consume_token()
            negation_count += 1
        left, comparisons = self.parse_sum(), []
        while self.token in _COMPARISONS:
            operation, is_swapped = _COMPARISONS[self.consume_token()]
            right = self.parse_sum()
            comparisons.append(
                self.graph.apply(operation, *((right, left) if is_swapped else (left, right)))
            )
            left = right
        result = self.join_conditions(comparisons or [left], "mul")
        for _ in range(negation_count):
            result = self.graph.apply("where", result, self.graph.zero, self.graph.one)
        return result

    def parse_sum(self) -> int:
        terms = {"+": [self.parse_product()], "-": []}
        while self.token in terms:
            terms[self.consume_token()].append(self.parse_product())
        return self.graph.apply(
            "sub", self.graph.reduce_balanced(terms["+"]), self.graph.reduce_balanced(terms["-"])
        )

    def parse_product(self) -> int:
        factors = {"*": [self.parse_power()], "/": []}
        while self.token in factors:
            offset, operator = self.offset, self.consume_token()
            factor = self.parse_power()
            if operator == "/" and factor == self.graph.zero:
                self.raise_error("division by zero", offset)
            factors[operator].append(factor)
        numerator, denominator = (self.graph.reduce_balanced(factors[key], "mul") for key in "*/")
        return self.graph.apply("div", numerator, denominator)

    def parse_power(self) -> int:
        """Parse a power, with any unary signs before it."""
        self.depth += 1
        if self.depth > MAX_NESTING_DEPTH:
            self.raise_error(f"nested too deeply, more than {MAX_NESTING_DEPTH} levels")
        if self.token in ("+", "-"):
            sign, operand = self.consume_token(), self.parse_power()
            result = operand if sign == "+" else self.graph.apply("neg", operand)
        else:
            result = self.parse_atom()
            if self.token in ("^", "**"):
                self.consume_token()
                result = self.graph.apply("pow", result, self.parse_power())
        self.depth -= 1
        return result

    def parse_atom(self) -> int:
        offset = self.offset
        if self.token_kind == "number":
            exponent = self.token.lower().partition("e")[2] or "0"
            if len(self.token) > MAX_LITERAL_LENGTH or abs(int(exponent)) > MAX_LITERAL_EXPONENT:
                self.raise_error("the number is too long or out of range")
            return self.graph.parse_literal(self.consume_token())
        if self.token_kind == "name":
            name = self.consume_token()
            if self.token == "(":
                return self.parse_call(name, offset)
            if re.search("[¹²³⁰⁴-⁹]", name):
                self.raise_error("write a power with ^, as in x^2", offset)
            if name in self.forbidden_names:
                self.raise_error(f"{name!r} {self.forbidden_names[name]}", offset)
            return self.graph.add_symbol(name)
        if self.token != "(":
            self.raise_syntax_error("a name, a number or '('")
        self.consume_token()
        result = self.parse_logic()
        self.consume_terminator(")")
        return result

    def parse_call(self, name: str, offset: int) -> int:
        function = _ALIASES.get(name, name)
        if function not in FUNCTIONS:
            self.raise_error(self.describe_unknown_function(name), offset)
        args = []
        while not args or self.token == ",":
            self.consume_token()
            args.append(self.parse_logic())
        self.consume_terminator(")")
        arity = ARGUMENT_COUNTS.get(function, 1)
        if len(args) != arity:
            noun = "argument" if arity == 1 else "arguments"
            self.raise_error(f"{name} takes {arity} {noun}, not {len(args)}", offset)
        return self.graph.apply(function, *args)

    def describe_unknown_function(self, name: str, *, min_similarity: float = 0.65) -> str:
        """Return the error message for a call of `name`, whose "(" is the current token.

        At `min_similarity`, "exp" is suggested for "expp", but not for "x".
        """
        name = name[:80]
        matches = difflib.get_close_matches(name.lower(), FUNCTIONS, 1, min_similarity)
        message = f"unknown function {name!r}"
        message += f" (did you mean {matches[0]!r}?)" if matches else ""
        time_argument = _TIME_ARGUMENT.match(self.text, self.offset)
        if name.lower() in _STEP_FUNCTIONS:
            time_argument = None
        if time_argument and time_argument[1] == ")":
            return f"{message}; for a state or an input, write {name} instead of {name}(t)"
        if time_argument or name.lower() in _DELAY_FUNCTIONS:
            return (
                f"{message}; delays are not supported: replace a delayed state with a chain of "
                "first-order states, or shift the times of a delayed input"
            )
        functions = ", ".join(sorted(FUNCTIONS))
        return f"{message}; a product needs its *, and the functions are {functions}"
