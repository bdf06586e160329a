"""Packed records and their weights, as the projection takes them."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from identax.data.input_prior import InputPrior
from identax.slra.elimination_tree import EliminationTree

Series = Float[Array, "slots variables"]

# A channel whose relative range is below this varies only by float64 rounding, and is constant.
CONSTANT_CHANNEL_TOLERANCE = 1e-14


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightedData:
    """Packed records. Weights that are constant in time have one row.

    Attributes:
        values: The samples, with zeros in missing entries and padding.
        weights: The weight of each squared correction; zero for missing and for exact entries.
        std: The standard deviation that the weights imply: zero for exact entries and padding,
            infinite for missing entries.
        typical_std: Each variable's geometric mean of `std` over its noisy entries, or else zero.
        tree: The elimination tree.
        noisy_columns: The variables that are not known to be exact throughout.
        input_prior: The prior of the missing inputs, which are missing in all other fields.
    """

    values: Series
    weights: Float[Array, "#slots variables"]
    std: Float[Array, "#slots variables"]
    typical_std: Float[Array, " variables"]
    tree: EliminationTree
    noisy_columns: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    input_prior: InputPrior | None = None

    @property
    def variable_count(self) -> int:
        return self.values.shape[1]

    @property
    def window_size(self) -> int:
        """The number of entries in a window of lag + 1 samples."""
        return (self.tree.lag + 1) * self.variable_count

    @property
    def missing_mask(self) -> Bool[Array, "#slots variables"]:
        return self.std == jnp.inf

    @property
    def observed_mask(self) -> Bool[Array, "slots variables"]:
        return ~self.missing_mask & self.tree.compute_sample_mask()[:, None]

    @property
    def overconstrained_mask(self) -> Bool[Array, " #slots"]:
        """The samples with more exact entries than the model has inputs."""
        mask = jnp.sum(self.std > 0, axis=1) < len(self.tree.lags)
        return mask if self.tree.time_invariant else mask & self.tree.compute_sample_mask()

    def is_overconstrained(self) -> Bool[Array, ""]:
        """Return whether an equation ends on an overconstrained sample.

        No equation ends on the exact samples of a given `past`.
        """
        lag = min(self.tree.lags)
        ends_equation = jnp.roll(self.tree.compute_window_mask(lag), lag)
        return jnp.any(self.overconstrained_mask & ends_equation)

    def find_constant_channels(self) -> Bool[Array, " variables"]:
        maximum = jnp.max(jnp.where(self.observed_mask, self.values, -jnp.inf), axis=0)
        minimum = jnp.min(jnp.where(self.observed_mask, self.values, jnp.inf), axis=0)
        return maximum - minimum <= CONSTANT_CHANNEL_TOLERANCE * jnp.abs(maximum)

    def count_observations(self) -> Int[Array, " variables"]:
        return self.observed_mask.sum(axis=0)

    def compute_center_and_scale(self, subtract_mean: bool) -> tuple[Array, Array]:
        """Return each channel's mean, or else zero, and its root mean square about that."""
        counts = jnp.maximum(self.count_observations(), 1).astype(float)
        center = self.values.sum(axis=0) / counts if subtract_mean else jnp.zeros(len(counts))
        centered = jnp.where(self.observed_mask, self.values - center[None, :], 0)
        mean_squares = jnp.sum(centered**2, axis=0) / counts
        # A constant channel has no scale, and takes the largest of the others.
        is_constant = mean_squares <= (CONSTANT_CHANNEL_TOLERANCE * center) ** 2
        fallback = jnp.where(is_constant.all(), 1, mean_squares.max())
        return center, jnp.sqrt(jnp.where(is_constant, fallback, mean_squares))

    def compute_cost(self, correction: Series) -> Float[Array, ""]:
        """Return the weighted sum of squares of `correction`."""
        return jnp.sum(self.weights * correction**2)

    def compute_energy(self) -> Float[Array, ""]:
        """Return the cost of correcting every noisy entry to zero."""
        return self.compute_cost(self.values)

    def count_redundant_equations(self) -> Int[Array, ""]:
        """Return the approximate degrees of freedom of the misfit to a given model."""
        window_count = self.tree.compute_window_mask(self.tree.lag).sum()
        return window_count * len(self.tree.lags) - self.missing_mask.sum()

    def standardize(self, center: Array | float, scale: Array) -> "WeightedData":
        """Return the data as (w − center) / scale, which divides the misfit by max(scale).

        `center` and `scale` are scalars, or have one entry for each variable.
        """
        relative_scale = scale / lax.stop_gradient(scale.max())
        fixed_scale = lax.stop_gradient(relative_scale)
        standardized = (self.values - jnp.atleast_2d(center)) / jnp.atleast_2d(scale)
        prior = self.input_prior
        if prior is not None:
            prior_mean = (prior.mean - jnp.atleast_2d(center)) / jnp.atleast_2d(scale)
            prior = InputPrior(
                jnp.where(prior.precision > 0, prior_mean, 0),
                prior.precision * jnp.atleast_2d(scale**2),
            )
        return dataclasses.replace(
            self,
            input_prior=prior,
            values=jnp.where(self.observed_mask, standardized, 0),
            weights=self.weights * jnp.atleast_2d(relative_scale**2),
            std=self.std / jnp.atleast_2d(fixed_scale),
            typical_std=self.typical_std / fixed_scale,
        )


def build_weighted_data(
    values: Series, weights: Array, tree: EliminationTree, noisy_columns: tuple[int, ...]
) -> WeightedData:
    """Return `WeightedData` for `weights` from zero (missing) to infinity (exact)."""
    std = lax.rsqrt(jnp.abs(lax.stop_gradient(weights)))
    # An outlier with zero weight must not affect scales or rounding errors.
    values = jnp.where(std < jnp.inf, values, 0)
    is_noisy = (std > 0) & jnp.isfinite(std)
    log_sums = jnp.sum(jnp.log(jnp.where(is_noisy, std, 1)), axis=0)
    geometric_means = jnp.exp(log_sums / is_noisy.sum(axis=0).astype(float))
    typical_std = jnp.where(is_noisy.any(axis=0), geometric_means, 0)
    finite_weights = jnp.where(std > 0, weights, 0)
    return WeightedData(values, finite_weights, std, typical_std, tree, noisy_columns)
