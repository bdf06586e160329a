"""Records, weights, exact values and initial conditions, packed for the projection."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from identax._jax.rare_branches import branch_on_rare_condition
from identax.common.types import NumericArray
from identax.data.formats import DataFormat
from identax.data.input_prior import InputPrior
from identax.data.padding import gather_rows, scatter_rows
from identax.data.records import Samples
from identax.lti.kernel import Lags
from identax.slra.elimination_tree import EliminationTree, build_elimination_tree, compute_packing
from identax.slra.weighted_data import WeightedData, build_weighted_data

Result = TypeVar("Result")

# The tree's triangular factors grow with the square of the order, and their cost with its cube.
MAX_ORDER, MAX_VARIABLES = 200, 200


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProjectionProblem:
    """Packed records, with one elimination tree or, if gaps are known only at run time, both.

    Attributes:
        values: The samples, with NaN in missing entries and zeros in padding.
        weights: From zero (missing) to infinity (exact); one row if they are constant in time.
        time_invariant_tree: The tree for weights that are constant in time and data without gaps.
        time_varying_tree: The tree for all other data.
        noisy_columns: The variables that are not known to be exact wherever they were measured.
        input_prior: The prior of the missing inputs, or None if all are unconstrained.
    """

    values: Float[NumericArray, "slots variables"]
    weights: Float[NumericArray, "#slots variables"]
    time_invariant_tree: EliminationTree | None
    time_varying_tree: EliminationTree | None
    noisy_columns: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    input_prior: InputPrior | None = None

    def run(self, function: Callable[[WeightedData], Result]) -> Result:
        """Call `function` on the data, with the fastest tree that is valid for them."""

        def run_with_tree(tree: EliminationTree) -> Result:
            return function(self._build_data(tree))

        trees = [
            tree for tree in (self.time_varying_tree, self.time_invariant_tree) if tree is not None
        ]
        if len(trees) == 1:
            return run_with_tree(trees[0])
        with_gaps, without_gaps = (functools.partial(run_with_tree, tree) for tree in trees)
        has_gaps = contains_gaps(self.values, self.weights)
        return branch_on_rare_condition(has_gaps, with_gaps, without_gaps)

    def has_invalid_entries(self) -> Bool[Array, ""]:
        """Return whether the values or the weights are such that an eager call would raise."""
        supports_gaps = self.time_varying_tree is not None
        is_invalid = jnp.isinf(self.values) if supports_gaps else ~jnp.isfinite(self.values)
        return is_invalid.any() | ~(self.weights >= 0).all()

    def _build_data(self, tree: EliminationTree) -> WeightedData:
        is_finite = jnp.isfinite(self.values)
        weights = jnp.where(self.weights >= 0, self.weights, 1)
        values = jnp.where(is_finite, self.values, 0)
        if tree.time_invariant:
            return build_weighted_data(values, weights, tree, self.noisy_columns)
        weights = jnp.where(is_finite, weights, 0)
        weights = jnp.where(tree.compute_sample_mask()[:, None], weights, jnp.inf)
        data = build_weighted_data(values, weights, tree, tuple(range(values.shape[1])))
        return dataclasses.replace(data, input_prior=self.input_prior)


class PackedRecords(NamedTuple):
    """A projection problem, and the positions of the caller's samples in it.

    Attributes:
        problem: The packed records.
        sample_slots: The slot of each of the caller's samples.
        lengths: The length of each record, including the samples of any `past`.
    """

    problem: ProjectionProblem
    sample_slots: Int[np.ndarray, " samples"]
    lengths: tuple[int, ...]

    def unpack(self, series: NumericArray) -> Samples:
        """Return the rows of a padded `series` that belong to the caller's samples."""
        return gather_rows(series, self.sample_slots)

    def perturb_values(self, perturbation: Samples) -> ProjectionProblem:
        """Return the problem with a finite `perturbation` added to the caller's samples.

        At a missing input it is added to the prior mean.
        """
        values, prior = self.problem.values, self.problem.input_prior
        padded_perturbation = scatter_rows(len(values), 0.0, self.sample_slots, perturbation)
        return dataclasses.replace(
            self.problem,
            values=values + padded_perturbation,
            input_prior=prior and prior.shift_mean(padded_perturbation),
        )

    def attach_prior(self, prior: InputPrior | None) -> "PackedRecords":
        """Return the records with a `prior` that has a row for each of the caller's samples."""
        if prior is None:
            return self
        pad = functools.partial(scatter_rows, len(self.problem.values), 0.0, self.sample_slots)
        padded_prior = InputPrior(pad(prior.mean), pad(prior.precision))
        return self._replace(problem=dataclasses.replace(self.problem, input_prior=padded_prior))


class DataStructure(NamedTuple):
    """The properties of the data that select the compiled program.

    Attributes:
        has_gaps: Whether a value is NaN or a weight is zero; None defers the test to run time.
        noisy_columns: The variables that are not known to be exact throughout.
    """

    has_gaps: bool | None
    noisy_columns: tuple[int, ...]


def detect_data_structure(values: Samples, weights: Samples) -> DataStructure:
    """Return the structure of concrete `values` and `weights`."""
    has_gaps = bool(np.isnan(values).any() or not np.asarray(weights).all())
    return DataStructure(has_gaps, tuple(np.flatnonzero(~np.isinf(weights).all(axis=0)).tolist()))


def contains_gaps(values: Samples, weights: Samples) -> Bool[Array, ""]:
    """Return the run-time value of `DataStructure.has_gaps`."""
    return jnp.isnan(values).any() | jnp.any(weights == 0)


def pack_records(
    values: Samples,
    data_format: DataFormat,
    lags: Lags,
    weights: Samples,
    past: Samples | None = None,
    structure: DataStructure | None = None,
) -> PackedRecords:
    """Pack the records into one padded series, and build the elimination trees that they need.

    Args:
        values: The concatenated records, without infinities.
        data_format: The source of the record lengths.
        lags: The lag of each row of the kernel.
        weights: One row, or one for each sample, which `past` requires.
        past: The max(lags) exact samples before each record, concatenated.
        structure: The structure of the data. By default it is detected from concrete arrays.
    """
    variable_count, lag, lengths = values.shape[1], max(lags), data_format.lengths
    if message := find_size_error(lengths, variable_count, lags):
        raise ValueError(message)
    structure = structure or detect_data_structure(values, weights)

    if past is not None:
        lengths = tuple(length + lag for length in lengths)
    slots, slot_count, *_ = compute_packing(lengths, lags, variable_count)
    if past is not None and lag:
        past_indices = find_leading_samples(lengths, lag).ravel()
        padded_past = scatter_rows(slot_count, 0.0, slots[past_indices], past)
        slots = np.delete(slots, past_indices)
        padded_values = scatter_rows(slot_count, 0.0, slots, values) + padded_past
    else:
        padded_values = scatter_rows(slot_count, 0.0, slots, values)

    has_constant_weights = len(weights) == 1
    may_be_time_invariant = has_constant_weights and not structure.has_gaps
    may_be_time_varying = not may_be_time_invariant or structure.has_gaps is None
    build_tree = functools.partial(build_elimination_tree, lengths, lags, variable_count)
    problem = ProjectionProblem(
        padded_values,
        weights if has_constant_weights else scatter_rows(slot_count, np.inf, slots, weights),
        time_invariant_tree=build_tree(time_invariant=True) if may_be_time_invariant else None,
        time_varying_tree=build_tree(time_invariant=False) if may_be_time_varying else None,
        # The time-varying program treats all columns alike, so it is shared by all patterns.
        noisy_columns=structure.noisy_columns
        if may_be_time_invariant
        else tuple(range(variable_count)),
    )
    return PackedRecords(problem, slots, lengths)


def find_leading_samples(lengths: tuple[int, ...], count: int) -> Int[np.ndarray, "records count"]:
    """Return the indices of the first `count` samples of each of the concatenated records."""
    return np.add.outer(np.cumsum((0, *lengths[:-1])), np.arange(count))


def find_size_error(lengths: tuple[int, ...], variable_count: int, lags: Lags) -> str:
    """Return the error message for records that `pack_records` rejects, or an empty string."""
    if variable_count > MAX_VARIABLES or sum(lags) > MAX_ORDER:
        return (
            f"the model has {variable_count} variables and order {sum(lags)}, but the limits are "
            f"{MAX_VARIABLES} and {MAX_ORDER}"
        )
    shortest_index = int(np.argmin(lengths))
    if lengths[shortest_index] <= max(lags):
        record_name = "w" if len(lengths) == 1 else f"w[{shortest_index}]"
        return (
            f"{record_name} is too short for the lag: it has {lengths[shortest_index]} samples, "
            f"and lag {max(lags)} needs at least {max(lags) + 1}"
        )
    return ""
