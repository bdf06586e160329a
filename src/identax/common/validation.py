"""Validation of single arguments, with errors that name the argument and the cause."""

import difflib
import importlib
import numbers
import operator
import reprlib
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from types import ModuleType
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

Column = Hashable
Names = tuple[Column, ...]


def import_optional(module: str) -> ModuleType:
    """Import a library that the extra of the same name installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {module}: install the extra identax[{module}]") from error


def convert_to_integer(value: object) -> int | None:
    """Return a Python, NumPy or JAX integer scalar as an int, and None for anything else."""
    if isinstance(value, bool | np.bool_) or not isinstance(value, SupportsIndex):
        return None
    try:
        return operator.index(value)
    except TypeError:  # Every array has `__index__`, whatever its shape and dtype.
        return None


def is_integer(value: object) -> bool:
    return convert_to_integer(value) is not None


def validate_integer(value: object, name: str, minimum: int = 0, maximum: int | None = None) -> int:
    """Return an integer from `minimum` to `maximum`, inclusive."""
    integer = convert_to_integer(value)
    if integer is None:
        raise TypeError(f"{name} must be a whole number, not {reprlib.repr(value)}")
    if integer < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {integer}")
    if maximum is not None and integer > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {integer:,}")
    return integer


def validate_bool(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def require_level(level: float) -> None:
    """Raise unless `level` is a confidence level."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")


def derive_seed(key: object) -> tuple[int, ...]:
    """Return a NumPy seed for a JAX key, an integer or None, without initializing a backend."""
    if isinstance(key, jax.Array):
        return tuple(jax.random.key_data(key).tolist())
    return (validate_integer(0 if key is None else key, "key"),)


def find_columns(
    selection: object, names: Names | None, column_count: int, name: str
) -> tuple[int, ...]:
    """Return the indices of one or several columns, which are selected by name or by index."""
    labels: Sequence[Column] = names or ()
    if convert_to_list := getattr(selection, "tolist", None):
        selection = convert_to_list()
    indices = []
    for column in _wrap_single_item(selection):
        index = convert_to_integer(column)
        if not isinstance(column, bool) and column in labels:
            indices.append(labels.index(column))
        elif index is not None and -column_count <= index < column_count:
            indices.append(index % column_count)
        else:
            named, numbered = reprlib.repr(list(labels)), f"0 to {column_count - 1}"
            known = f"named {named}" if labels else f"numbered {numbered}"
            raise ValueError(f"{name} names the column {column!r}, but the columns are {known}")
    if len(set(indices)) < len(indices):
        raise ValueError(f"{name} names a column twice: {selection!r}")
    return tuple(indices)


def find_input_columns(inputs: object, names: Names | None, column_count: int) -> tuple[int, ...]:
    """Return the indices of the inputs, given as columns or as a count of leading columns."""
    if isinstance(inputs, numbers.Number) or is_integer(inputs):
        indices = range(validate_integer(inputs, "inputs", maximum=sys.maxsize))
    else:
        indices = find_columns(inputs, names, column_count, "inputs")
    if len(indices) >= column_count:
        raise ValueError(
            f"inputs asks for {len(indices)} of {column_count} variables, which leaves no output; "
            "each record must hold the inputs and the outputs side by side, one in each column"
        )
    return tuple(indices)


def validate_names(names: object, name: str) -> tuple[str, ...]:
    """Return distinct names, from one name or several."""
    items = _wrap_single_item(names)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} must be a list of names, not {reprlib.repr(names)}")
    duplicates = [item for item, count in Counter(items).items() if count > 1]
    if duplicates:
        raise ValueError(f"{name} holds the name {duplicates[0]!r} twice")
    return tuple(map(str, items))


def require_known(
    given: Iterable[object],
    known: Collection[object],
    name: str,
    plural_noun: str,
    *,
    max_listed: int = 20,
) -> None:
    """Raise for an item of `given` that is not in `known`, whose items `plural_noun` describes."""
    known_set = set(known)
    for item in given:
        if isinstance(item, Hashable) and item in known_set:
            continue
        listed = [str(label) for label in list(known)[:max_listed]]
        if len(known) > max_listed:
            listed.append("…")
        if listed:
            alternatives = f"the {plural_noun} are {', '.join(listed)}"
        else:
            alternatives = f"there are no {plural_noun}"
        raise ValueError(
            f"{name} names {reprlib.repr(item)}{suggest_name(item, known)}, but {alternatives}"
        )


def suggest_name(name: object, known: Iterable[object]) -> str:
    """Return " (did you mean ...?)" with the known name closest to `name`, or an empty string."""
    by_lowercase = {str(label).lower(): label for label in known}
    query = str(name)[:100].lower().strip()  # The comparison is quadratic in the length.
    matches = difflib.get_close_matches(query, by_lowercase, n=1, cutoff=0.5)
    return f" (did you mean {by_lowercase[matches[0]]!r}?)" if matches else ""


def require_float64() -> None:
    """Raise under JAX's default of float32, in which the results would be wrong."""
    if jnp.result_type(float) != jnp.float64:
        raise ValueError(
            "identax needs float64, which is switched off in JAX. Add this line before you "
            'create any array:\n\n    jax.config.update("jax_enable_x64", True)'
        )


def _wrap_single_item(value: object) -> list[object]:
    """Return the items of an iterable, where a string or a scalar is one item."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
