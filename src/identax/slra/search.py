"""The traceable core of `ident`: from packed records to the best kernel and its trajectory."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from identax.common.status import Status, select_status
from identax.lti.kernel import Chart, KernelRows, compute_direction_mask, recenter_chart
from identax.numerics.control_flow import add_data_dependency, create_zeros_like_result
from identax.numerics.implicit import differentiate_minimum
from identax.optimize.levenberg_marquardt import LevenbergMarquardt
from identax.optimize.multistart import Scheduler, run_multistart
from identax.optimize.optimizer import Optimizer
from identax.optimize.problem import Problem
from identax.optimize.quadratic_model import QuadraticModel
from identax.optimize.schedulers import InterleavedScheduler
from identax.slra.constraints import is_feasible
from identax.slra.diagnosis import FitDiagnostics, LocalMinimum
from identax.slra.linearization import MisfitSolution, linearize_misfit
from identax.slra.prior_projection import has_prior_entries, is_noise_free, project_with_prior
from identax.slra.problem import ProjectionProblem
from identax.slra.projection import compute_misfit_norm, project_on_behavior
from identax.slra.representation import (
    KernelRepresentation,
    canonicalize_rows,
    convert_to_data_units,
    convert_to_scaled_rows,
    find_equilibrium,
)
from identax.slra.starts import KernelStartGenerator
from identax.slra.subspace import WindowPlan
from identax.slra.weighted_data import Series, WeightedData

# Shared instances, since constructing and comparing Equinox modules would slow down every call.
_DEFAULT_OPTIMIZER, _DEFAULT_SCHEDULER = LevenbergMarquardt(), InterleavedScheduler()


class KernelSolution(NamedTuple):
    """The best start's model, misfit, closest trajectory, step count and status."""

    model: KernelRepresentation
    misfit: Float[Array, ""]
    trajectory: Series
    steps: Int[Array, ""]
    status: Int[Array, ""]


class _FitValues(NamedTuple):
    """The values at the minimum that have derivatives in the data.

    `noise_variance` is None unless the data have an input prior.
    """

    rows: KernelRows
    cost: Float[Array, ""]
    correction: Series
    noise_variance: Float[Array, ""] | None


class _SearchResult(NamedTuple):
    """The best start's minimum, closest trajectory, step count and optimizer status."""

    chart: Chart
    quadratic_model: QuadraticModel
    solution: MisfitSolution
    steps: Int[Array, ""]
    status: Int[Array, ""]


class _PriorSearchState(NamedTuple):
    use_prior: Bool[Array, ""]
    result: _SearchResult
    is_final: Bool[Array, ""]


@dataclasses.dataclass(frozen=True)
class KernelSearch:
    """The solver of (SYSID). It is hashed by value, as a static argument of `jit` must be.

    Attributes:
        inputs: The columns of the inputs.
        affine: Whether the model has an offset.
        allow_constant_channels: Whether a constant channel is valid, as in an impulse response.
        start_generator: The source of the starting kernels, unless a model is given.
        optimizer: The local optimizer, whose fields must be hashable.
        scheduler: The multi-start policy.
        diagnostics: The tests of the fitted kernel.
        max_equilibrium_distance: The largest offset from the mean, in units of the data's scale.
        max_noise_free_steps: The step limit of the search without the input prior.
    """

    inputs: tuple[int, ...]
    affine: bool
    allow_constant_channels: bool = False
    start_generator: KernelStartGenerator = dataclasses.field(default_factory=KernelStartGenerator)
    optimizer: Optimizer = _DEFAULT_OPTIMIZER
    scheduler: Scheduler = _DEFAULT_SCHEDULER
    diagnostics: FitDiagnostics = dataclasses.field(default_factory=FitDiagnostics)
    max_equilibrium_distance: float = 1e7
    max_noise_free_steps: int = 30

    def solve(
        self, problem: ProjectionProblem, start: WindowPlan | KernelRepresentation, max_steps: int
    ) -> KernelSolution:
        """Fit a kernel, from a given model or from the starts that a `WindowPlan` yields."""
        solution = problem.run(lambda data: self._fit_data(data, start, max_steps))
        status = select_status(
            (problem.has_invalid_entries(), Status.INVALID_DATA), (True, solution.status)
        )
        # The search ignored the invalid entries, so its misfit must not be the minimum of a batch.
        nan_if_invalid = jnp.where(status == int(Status.INVALID_DATA), jnp.nan, 0.0)
        return solution._replace(status=status, misfit=solution.misfit + nan_if_invalid)

    def _fit_data(
        self, raw_data: WeightedData, start: WindowPlan | KernelRepresentation, max_steps: int
    ) -> KernelSolution:
        lags, variable_count = raw_data.tree.lags, raw_data.variable_count
        outputs = tuple(column for column in range(variable_count) if column not in self.inputs)
        center, scale = raw_data.compute_center_and_scale(subtract_mean=self.affine)
        differentiable_data = raw_data.standardize(center, scale)
        data = lax.stop_gradient(differentiable_data)

        if isinstance(start, KernelRepresentation):
            given_rows = convert_to_scaled_rows(start, center, scale, self.affine)
            starting_rows = lax.stop_gradient(given_rows)[None]
        else:
            starting_rows = self.start_generator.compute_rows(data, start, self.inputs, self.affine)
        minimize = self._minimize_misfit if data.input_prior is None else self._minimize_with_prior
        chart, quadratic_model, misfit_solution, steps, optimizer_status = minimize(
            data, starting_rows, max_steps
        )
        parameter_mask = compute_direction_mask(lags, variable_count, self.affine).ravel()
        minimum = LocalMinimum(chart, quadratic_model, misfit_solution.correction, parameter_mask)
        rows, cost, correction, _ = _differentiate_fit(
            minimum, misfit_solution, differentiable_data
        )

        rows = canonicalize_rows(rows, lags, variable_count, outputs)
        offset, is_drifting, dependency = None, False, rows
        if self.affine:
            equilibrium, is_drifting = find_equilibrium(
                rows, variable_count, self.max_equilibrium_distance
            )
            offset, dependency = center + scale * equilibrium, equilibrium
        diagnosis = self.diagnostics.diagnose_fit(
            minimum._replace(correction=add_data_dependency(dependency, minimum.correction)),
            data,
            self.inputs,
        )
        has_constant_channel = raw_data.find_constant_channels().any()
        violates_equations = ~is_feasible(minimum.chart.rows, data, minimum.correction)
        status = select_status(
            (~data.observed_mask.any(axis=0).all(), Status.INVALID_DATA),
            (has_constant_channel & (not self.allow_constant_channels), Status.CONSTANT_CHANNEL),
            (optimizer_status == int(Status.NOT_FINITE), Status.NOT_FINITE),
            (data.is_overconstrained() & violates_equations, Status.INFEASIBLE),
            (optimizer_status == int(Status.MAX_STEPS), Status.MAX_STEPS),
            (diagnosis != int(Status.CONVERGED), diagnosis),
            (is_drifting, Status.NO_EQUILIBRIUM),
            (True, optimizer_status),
        )

        zero_tolerance = self.diagnostics.singularity_tolerance
        kernel = convert_to_data_units(rows, lags, outputs, scale, zero_tolerance)
        imputed_values = jnp.where(raw_data.missing_mask, center[None, :], raw_data.values)
        return KernelSolution(
            model=KernelRepresentation(kernel, offset, lags),
            misfit=compute_misfit_norm(cost, data, correction) * lax.stop_gradient(scale.max()),
            trajectory=imputed_values + correction * scale[None, :],
            steps=steps,
            status=status,
        )

    def _minimize_with_prior(
        self, data: WeightedData, starting_rows: Array, max_steps: int
    ) -> _SearchResult:
        """Search without the input prior, and then with it unless the data are noise-free."""

        @jax.jit(inline=True)  # Traced once, for its shapes and for the loop.
        def minimize_pass(use_prior: Array) -> _SearchResult:
            step_limit = jnp.where(
                use_prior, max_steps, jnp.minimum(max_steps, self.max_noise_free_steps)
            )
            return self._minimize_misfit(data, starting_rows, step_limit, use_prior)

        def run_pass(state: _PriorSearchState) -> _PriorSearchState:
            result = minimize_pass(state.use_prior)
            is_exact = is_noise_free(data, result.quadratic_model.cost)
            is_exact &= result.status == int(Status.CONVERGED)
            return _PriorSearchState(jnp.bool(True), result, state.use_prior | is_exact)

        # Without prior entries both passes solve the same problem, so the first is skipped.
        use_prior = ~has_prior_entries(data)
        initial_state = _PriorSearchState(
            use_prior, create_zeros_like_result(minimize_pass, use_prior), jnp.bool(False)
        )
        return lax.while_loop(lambda state: ~state.is_final, run_pass, initial_state).result

    def _minimize_misfit(
        self,
        data: WeightedData,
        starting_rows: Array,
        max_steps: Array | int,
        use_prior: Array | bool = True,
    ) -> _SearchResult:
        """Return the best minimum of all starts."""
        lags, variable_count = data.tree.lags, data.variable_count
        direction_mask = compute_direction_mask(lags, variable_count, self.affine)

        def retract(chart: Chart, step: Array) -> Chart:
            moved = chart._replace(rows=chart.apply_step(step))
            return recenter_chart(moved, lags, variable_count, jnp)

        start_count, _, coefficient_count = starting_rows.shape
        directions = jnp.zeros((start_count, *direction_mask.shape, coefficient_count))
        solution, _ = run_multistart(
            self.optimizer,
            Problem(lambda chart: linearize_misfit(chart, data, use_prior), retract),
            Chart(starting_rows, directions),
            self.scheduler,
            max_steps=max_steps,
        )
        return _SearchResult(
            solution.point, solution.model, solution.auxiliary, solution.step_count, solution.status
        )


def _differentiate_fit(
    minimum: LocalMinimum, solution: MisfitSolution, data: WeightedData
) -> _FitValues:
    """Return the values at `minimum`, with derivatives in `data`."""
    chart, free_mask = minimum.chart, minimum.parameter_mask
    if solution.is_prior_active is not None:
        free_mask = jnp.append(free_mask, solution.is_prior_active)
    values = _FitValues(
        chart.rows, minimum.quadratic_model.cost, solution.correction, solution.noise_variance
    )
    return differentiate_minimum(_evaluate_step, values, (chart.directions, data), free_mask)


def _evaluate_step(
    step: Array, minimum: _FitValues, arguments: tuple[Array, WeightedData]
) -> tuple[Array, _FitValues]:
    """Return the cost and the fit's values one `step` from the minimum.

    With an input prior, the last entry of `step` is the change of log(noise variance).
    """
    directions, data = arguments
    if minimum.noise_variance is not None:
        rows = Chart(minimum.rows, directions).apply_step(step[:-1])
        noise_variance = minimum.noise_variance * jnp.exp(step[-1])
        cost, correction = project_with_prior(rows, data, noise_variance)
        return cost, _FitValues(rows, cost, correction, noise_variance)
    rows = Chart(minimum.rows, directions).apply_step(step)
    projection, _ = project_on_behavior(rows, data)
    return projection.cost, _FitValues(rows, projection.cost, projection.correction, None)
