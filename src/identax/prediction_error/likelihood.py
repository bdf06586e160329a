"""The maximization of the Gaussian likelihood, by one compiled program for many structures.

Each output has its own variance, which is concentrated out. The cost is the geometric mean of
those variances: exp(deviance / n), for n measured outputs and the deviance −2 log L.
"""

import enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from identax.common.status import Status
from identax.optimize.block_arrow import ArrowEquations, BlockArrowSolver, build_from_arrow
from identax.optimize.levenberg_marquardt import LevenbergMarquardt
from identax.optimize.optimizer import OptimizerState
from identax.optimize.problem import Problem
from identax.optimize.quadratic_model import QuadraticModel
from identax.optimize.run import run_optimizer
from identax.prediction_error.jacobian import (
    ErrorModel,
    Errors,
    Linearization,
    linearize_exact,
    linearize_sparse,
)
from identax.prediction_error.parameters import Dimensions, Parameters, build_innovations_model
from identax.prediction_error.records import BLOCK_LENGTH

# A variance below this fraction of the output's variance is a float64 rounding error.
MIN_VARIANCE = 1e-14


class Filter(enum.Enum):
    """How the prediction errors allow for missing values.

    `STEADY` only skips missing outputs, `DISTURBANCE` also follows the growing uncertainty of the
    disturbance across a gap, and `EXACT` that of the plant's state too.
    """

    STEADY = enum.auto()
    DISTURBANCE = enum.auto()
    EXACT = enum.auto()


class RunSettings(NamedTuple):
    """The settings of one run.

    Attributes:
        max_steps: The most steps.
        tolerance: The run ends when a step would lower the deviance by less than this.
        stagnation: It also ends after three steps that each lower it by less than this.
        max_deviance: It also ends when the deviance is not expected to fall below this.
        initial_damping: The damping of the first step.
        requires_stability: Whether the plant of a model with a gain must be stable.
    """

    max_steps: ArrayLike
    tolerance: ArrayLike
    stagnation: ArrayLike
    max_deviance: ArrayLike
    initial_damping: ArrayLike
    requires_stability: ArrayLike


class Maximum(NamedTuple):
    """The end of a run.

    Attributes:
        vector: The parameters.
        deviance: −2 log L, without its constant.
        information_factor: An upper triangular root of the shared parameters' information.
        residuals, simulated, innovations: As in `Errors`.
        status: A `Status` code.
    """

    vector: Float[Array, " parameters"]
    deviance: Float[Array, ""]
    information_factor: Float[Array, "shared shared"]
    residuals: Float[Array, "rows outputs"]
    simulated: Float[Array, "rows outputs"]
    innovations: Float[Array, "rows outputs"]
    status: Int[Array, ""]


class _PrunedLevenbergMarquardt(LevenbergMarquardt):
    """Also terminates when `lookahead_steps` undamped steps would not reach `max_cost`."""

    max_cost: ArrayLike = np.inf
    lookahead_steps: float = 2.0

    def terminate(self, problem: Problem, state: OptimizerState) -> Int[Array, ""]:
        expected_cost = state.model.cost - self.lookahead_steps * self.estimate_reduction(state)
        return jnp.where(
            expected_cost > self.max_cost,
            jnp.int32(Status.STALLED),
            super().terminate(problem, state),
        )


def linearize_errors(parameters: Parameters, model: ErrorModel, kind: Filter) -> Linearization:
    if kind is Filter.EXACT:
        return linearize_exact(parameters, model)
    return linearize_sparse(parameters, model, is_time_varying=kind is Filter.DISTURBANCE)


@partial(jax.jit, static_argnames=("sizes", "kind"))
def maximize_likelihood(
    start: Float[Array, " parameters"],
    is_free: Bool[Array, " parameters"],
    model: ErrorModel,
    settings: RunSettings,
    sizes: Dimensions,
    kind: Filter,
) -> Maximum:
    """Optimize the parameters in `is_free`."""
    sample_count = jnp.sum(model.records.pattern.is_observed, dtype=float)

    def compute_local_model(vector: Array) -> tuple[QuadraticModel, Errors]:
        parameters = sizes.unpack_vector(vector)
        linearization = linearize_errors(parameters, model, kind)
        deviance, equations = _build_equations(linearization, vector, is_free, model, sizes)
        cost = jnp.exp(deviance / sample_count)
        if sizes.regressor_count > sizes.input_count + 1:
            is_allowed = _is_plant_stable(parameters, model) | ~jnp.asarray(
                settings.requires_stability
            )
            cost = jnp.where(is_allowed, cost, jnp.nan)  # The optimizer rejects such a point.
        equations = ArrowEquations(*(cost / sample_count * block for block in equations))
        return build_from_arrow(cost, equations), linearization.errors

    optimizer = _PrunedLevenbergMarquardt(
        BlockArrowSolver(sizes.shared_count),
        tolerance=settings.tolerance / sample_count,
        initial_damping=settings.initial_damping,
        max_cost=jnp.exp(settings.max_deviance / sample_count),
        stagnation_tolerance=settings.stagnation / sample_count,
        stall_cosine=20 * jnp.sqrt(settings.stagnation / sample_count),
        max_stagnant_steps=3,
        damping_growth=10.0,
    )
    problem = Problem(compute_local_model, bounds=_build_bounds(sizes))
    solution = run_optimizer(optimizer, problem, start, max_steps=settings.max_steps)
    cost, factor = (
        solution.model.cost,
        solution.model.factor[sizes.local_count :, : sizes.shared_count],
    )
    return Maximum(
        vector=solution.point,
        deviance=sample_count * jnp.log(cost),
        information_factor=factor * jnp.sqrt(sample_count / cost),
        residuals=solution.auxiliary.residuals,
        simulated=solution.auxiliary.simulated,
        innovations=solution.auxiliary.innovations,
        status=solution.status,
    )


def _build_equations(
    linearization: Linearization,
    vector: Array,
    is_free: Array,
    model: ErrorModel,
    sizes: Dimensions,
) -> tuple[Array, ArrowEquations]:
    """Return the deviance and its normal equations.

    A disturbance's initial state has the prior of `state_variances`, or it would act as a free
    transient. It also has a standard normal one, in units of the output's standard deviation, or it
    could cancel any offset as the disturbance nears an integrator.
    """
    errors, columns, indices = linearization
    pattern, shared_count = model.records.pattern, sizes.shared_count
    size = shared_count + sizes.local_count
    counts = pattern.is_observed.sum(axis=0, dtype=float)
    state_squares = jnp.sum(sizes.unpack_vector(vector).noise_states ** 2, axis=(0, 1))
    squares = jnp.sum(errors.residuals**2, axis=0) + state_squares / model.state_variances
    variances = squares / jnp.maximum(counts, 1) + MIN_VARIANCE
    deviance = counts @ jnp.log(variances) + state_squares.sum()
    state_outputs = np.zeros(sizes.size, int)
    sizes.unpack_vector(state_outputs).noise_states[:] = 1 + np.arange(sizes.output_count)
    precisions = jnp.pad(1 + 1 / (model.state_variances * variances), (1, 0))[state_outputs]

    # The residuals are the last column, and so the gradient is.
    columns = jnp.concatenate([columns, errors.residuals[..., None]], axis=2)
    indices = np.column_stack([indices, np.full(len(indices), size)])
    grams = jnp.einsum("tia,tib->iab", columns, columns) / variances[:, None, None]
    total = jnp.zeros((size + 1, size + 1)).at[indices[:, :, None], indices[:, None]].add(grams)
    local = total[None, shared_count:-1]
    if sizes.record_count > 1:
        is_local = (shared_count <= indices[0]) & (indices[0] < size)
        blocks = columns.reshape(-1, BLOCK_LENGTH, *columns.shape[1:])
        products = jnp.einsum("ktia,ktib->kiab", blocks[..., is_local], blocks)
        sums = jax.ops.segment_sum(
            products, pattern.record_indices[::BLOCK_LENGTH], sizes.record_count
        )
        rows = indices[:, is_local, None] - shared_count
        local = jnp.zeros((sizes.record_count, sizes.local_count, size + 1))
        local = local.at[:, rows, indices[:, None]].add(sums / variances[None, :, None, None])

    local_prior = precisions[shared_count:].reshape(sizes.record_count, -1, 1)
    local = local + local_prior * np.eye(sizes.local_count, size + 1, shared_count)[None]
    local = local.at[..., -1].add((precisions * vector)[shared_count:].reshape(local.shape[:2]))
    shared_mask, local_mask = (
        is_free[:shared_count],
        is_free[shared_count:].reshape(local.shape[:2]),
    )
    column_mask = jnp.hstack(
        [jnp.tile(shared_mask, (len(local), 1)), local_mask, np.ones((len(local), 1), bool)]
    )
    shared = jnp.hstack([total[:shared_count, :shared_count], total[:shared_count, -1:]])
    return deviance, ArrowEquations(
        jnp.where(shared_mask[:, None] & jnp.append(shared_mask, True)[None], shared, 0),
        jnp.where(local_mask[..., None] & column_mask[:, None], local, 0),
    )


def _build_bounds(
    sizes: Dimensions, max_moving_average: float = 0.999, min_innovation_variance: float = 1e-11
) -> tuple[Array, Array]:
    """Return the bounds. The Riccati recursion loses a variance below the minimum to rounding."""
    upper = np.full(sizes.size, np.inf)
    limits = sizes.unpack_vector(upper)
    limits.reflections[:], limits.noise[0], limits.noise[1] = 1, 1, max_moving_average
    limits.log_variances[:] = -np.log(min_innovation_variance)
    return jnp.asarray(-upper), jnp.asarray(upper)


def _is_plant_stable(parameters: Parameters, model: ErrorModel, squaring_count: int = 40) -> Array:
    """Return whether the poles lie within the radius. Unlike `eigvals`, this has a fixed cost."""
    A = build_innovations_model(parameters, model.is_coupled, model.radius, jnp).A / model.radius
    return jnp.isfinite(lax.fori_loop(0, squaring_count, lambda _, x: x @ x, A)).all()
