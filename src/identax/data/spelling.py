"""One spelling for names that look the same and differ only in their Unicode code points.

Keyboards type the micro sign µ, while Python identifiers and LaTeX shortcuts give the Greek letter
μ. Within a call, every such name takes its first spelling, so a model keeps the one it was given.
"""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import ParamSpec, TypeVar

import narwhals.stable.v2 as nw
from narwhals.stable.v2.dependencies import is_into_dataframe, is_into_series

P = ParamSpec("P")
T = TypeVar("T")

_WORD = re.compile(r"[\w\u0300-\u036f]+")
_MICRO_SIGN, _GREEK_MU = "\u00b5", "\u03bc"


def unify_spellings(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function, so that equivalent names in its arguments are equal.

    An argument with a `_list_names` method, such as a model, determines the spelling of its names.
    One with a `_map_text` method, such as an event, is respelled through that.
    """

    @functools.wraps(function)
    def call_with_unified_names(*args: P.args, **kwargs: P.kwargs) -> T:
        unifier = _NameUnifier()
        for argument in (*args, *kwargs.values()):
            if hasattr(type(argument), "_list_names"):
                unifier.respell_labels(argument._list_names())  # pyright: ignore[reportAttributeAccessIssue]
        positional = [unifier.respell(argument) for argument in args]
        keywords = {keyword: unifier.respell(argument) for keyword, argument in kwargs.items()}
        return function(*positional, **keywords)  # pyright: ignore[reportCallIssue]

    return call_with_unified_names


class _NameUnifier:
    """Maps each name to the first of its equivalent spellings in one call."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}

    def respell(self, value: object, depth: int = 2) -> object:
        """Return text, or a container of text or labels, in the first spellings.

        A value that needs no change is returned itself. `depth` is the number of container levels
        to enter: a list of experiments, and the dict or frame of each.
        """
        if isinstance(value, str):
            return value if value.isascii() else _WORD.sub(self._respell_word, value)
        if hasattr(type(value), "_map_text"):
            return value._map_text(self.respell)  # pyright: ignore[reportAttributeAccessIssue]
        if depth == 0:
            return value
        if isinstance(value, Mapping):
            keys, items = self.respell_labels(value), list(value.values())
            respelled = [self.respell(item, depth - 1) for item in items]
            if keys == list(value) and _are_unchanged(respelled, items):
                return value
            if len(set(keys)) < len(keys):
                duplicate = next(key for key in keys if keys.count(key) > 1)
                raise ValueError(f"the name {duplicate!r} is given twice, in two Unicode forms")
            return dict(zip(keys, respelled, strict=True))
        if isinstance(value, list | tuple):
            if not value or not _may_hold_names(value[0]):
                return value
            respelled = [self.respell(item, depth - 1) for item in value]
            return value if _are_unchanged(respelled, value) else respelled
        return self._respell_table(value) if hasattr(value, "to_numpy") else value

    def respell_labels(self, labels: Iterable[object]) -> list[object]:
        return [self.respell(label, 0) for label in labels]

    def _respell_word(self, match: re.Match[str]) -> str:
        key = unicodedata.normalize("NFC", match[0]).replace(_MICRO_SIGN, _GREEK_MU)
        return self._spellings.setdefault(key, match[0])

    def _respell_table(self, value: object) -> object:
        if is_into_series(value):
            series = nw.from_native(value, series_only=True)
            if (name := self.respell(series.name, 0)) != series.name:
                series = series.alias(str(name))
            index = nw.maybe_get_index(series)
            native = series.to_native()
            if index is None or index.inferred_type != "string":
                return native
            labels = self.respell_labels(index)
            return native if labels == list(index) else native.set_axis(labels)
        if not is_into_dataframe(value):
            return value
        frame = nw.from_native(value, eager_only=True)
        pairs = zip(frame.columns, self.respell_labels(frame.columns), strict=True)
        changes = {old: str(new) for old, new in pairs if isinstance(old, str) and old != new}
        return frame.rename(changes).to_native() if changes else value


def _may_hold_names(value: object) -> bool:
    return isinstance(value, str | Mapping) or any(
        hasattr(value, x) for x in ("to_numpy", "_map_text")
    )


def _are_unchanged(new: Iterable[object], old: Iterable[object]) -> bool:
    pairs = zip(new, old, strict=True)
    return all(a is b or (isinstance(a, str) and a == b) for a, b in pairs)
