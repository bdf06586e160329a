"""The Levenberg–Marquardt optimizer, with bounds and a retraction."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PyTree

from identax.common.status import Status, select_status
from identax.optimize.linear_solvers import DenseSolver, LinearSolver, StepProposal
from identax.optimize.optimizer import RUNNING, Optimizer, OptimizerState, StepResult
from identax.optimize.packing import select_tree
from identax.optimize.problem import Problem
from identax.optimize.quadratic_model import TINY, QuadraticModel, Scalar


class _InternalState(NamedTuple):
    """The state of Levenberg–Marquardt, apart from the point and its model.

    Attributes:
        proposal: The next trial step.
        damping: λ, relative to the squared column norms.
        damping_growth: The factor on λ after the next rejection.
        stagnant_step_count: The number of consecutive steps with a negligible reduction.
        is_contracting: Whether the Gauss–Newton reduction fell fast in the last step.
    """

    proposal: StepProposal
    damping: Scalar
    damping_growth: Scalar
    stagnant_step_count: Int[Array, ""]
    is_contracting: Bool[Array, ""]


class LevenbergMarquardt(Optimizer):
    """Damped Gauss–Newton steps, with Nielsen's damping update.

    Attributes:
        linear_solver: Computes the damped step.
        tolerance: The run has converged when an undamped step would reduce the cost by less than
            this fraction. The default is below the rounding error of the cost, but not of the
            gradient.
        initial_damping: The damping of the first step, relative to the squared column norms.
        warm_start_damping: The initial damping after `configure_warm_start`.
        min_damping: The lower bound of the damping.
        min_damping_factor: The smallest factor on the damping after an accepted step.
        damping_growth: The factor on the damping after a rejected step. It doubles with each
            consecutive rejection.
        max_stagnant_steps: The run also terminates after this many stagnant steps, since with
            large residuals Gauss–Newton converges only linearly.
        stagnation_tolerance: A step is stagnant if its relative reduction is below this.
        stagnation_growth_steps: The stagnation tolerance grows quadratically, and has doubled
            after this many steps, which terminates slow progress along a flat valley.
        contraction_ratio: Stagnation does not terminate a run while each step multiplies the
            Gauss–Newton reduction by less than this.
        overdamped_ratio: A step is overdamped if it predicts less than this fraction of the
            Gauss–Newton reduction.
        damping_decrease_ratio: An overdamped step is not stagnant if it multiplies the damping
            by less than this.
        stall_cosine: A stagnant run has stalled, not converged, if the cosine between the
            residual and a column of the Jacobian exceeds this.
        min_relative_noise: The lower bound of the relative rounding error of a cost.
    """

    linear_solver: LinearSolver = eqx.field(default_factory=DenseSolver)
    tolerance: ArrayLike = 1e-20
    initial_damping: ArrayLike = 1e-4
    warm_start_damping: float = 1e-9
    min_damping: float = 1e-30
    min_damping_factor: float = 0.1
    damping_growth: float = 2.0
    max_stagnant_steps: int = 5
    stagnation_tolerance: ArrayLike = 1e-7
    stagnation_growth_steps: float = 20.0
    contraction_ratio: float = 0.4
    overdamped_ratio: float = 0.1
    damping_decrease_ratio: float = 0.9
    stall_cosine: ArrayLike = 1e-2
    min_relative_noise: float = 1e-14

    def init(self, problem: Problem, start: PyTree, model: QuadraticModel) -> OptimizerState:
        zero = jnp.zeros(())
        # The zero step makes the start the first trial point.
        proposal = StepProposal(
            step=self.linear_solver.create_zero_step(start, model),
            predicted_reduction=zero,
            gauss_newton_reduction=jnp.full_like(zero, jnp.inf),
            max_scaled_gradient=zero,
        )
        internal = _InternalState(
            proposal=proposal,
            damping=jnp.asarray(self.initial_damping, float),
            damping_growth=jnp.asarray(self.damping_growth, float),
            stagnant_step_count=jnp.int32(0),
            is_contracting=jnp.array(False),
        )
        return OptimizerState(start, model, internal)

    def step(
        self, problem: Problem, state: OptimizerState, step_index: Int[Array, ""]
    ) -> StepResult:
        previous: StepProposal = state.internal.proposal
        trial_point = problem.apply_step(state.point, previous.step)
        trial_model, auxiliary = problem.compute_local_model(trial_point)
        internal, is_accepted = self._evaluate_trial_step(state, trial_model, step_index)
        point, model = select_tree(
            is_accepted, (trial_point, trial_model), (state.point, state.model)
        )
        proposal = self.linear_solver.compute_step(
            problem, point, model, internal.damping, previous
        )
        contraction_threshold = self.contraction_ratio * previous.gauss_newton_reduction
        internal = internal._replace(
            proposal=proposal,
            is_contracting=proposal.gauss_newton_reduction < contraction_threshold,
        )
        return StepResult(OptimizerState(point, model, internal), auxiliary, is_accepted)

    def terminate(self, problem: Problem, state: OptimizerState) -> Int[Array, ""]:
        internal: _InternalState = state.internal
        cost, noise, proposal = state.model.cost, state.model.noise, internal.proposal
        min_reduction = self.tolerance * cost + noise**2 / (cost + TINY**2)
        is_stagnant = internal.stagnant_step_count >= self.max_stagnant_steps
        has_stagnated = is_stagnant & ~internal.is_contracting
        has_large_gradient = proposal.max_scaled_gradient > self.stall_cosine**2 * cost + noise
        return select_status(
            (~jnp.isfinite(cost), Status.NOT_FINITE),
            (proposal.gauss_newton_reduction <= min_reduction, Status.CONVERGED),
            (has_stagnated & has_large_gradient, Status.STALLED),
            (has_stagnated, Status.CONVERGED),
            (True, RUNNING),
        )

    def estimate_reduction(self, state: OptimizerState) -> Scalar:
        return state.internal.proposal.gauss_newton_reduction

    def configure_warm_start(self, is_warm_start: ArrayLike) -> Self:
        damping = jnp.where(is_warm_start, self.warm_start_damping, self.initial_damping)
        return dataclasses.replace(self, initial_damping=damping)

    def _evaluate_trial_step(
        self, state: OptimizerState, trial: QuadraticModel, step_index: Int[Array, ""]
    ) -> tuple[_InternalState, Bool[Array, ""]]:
        """Update the damping and the stagnation count, and return whether to accept `trial`."""
        internal: _InternalState = state.internal
        current, predicted = state.model, internal.proposal.predicted_reduction
        is_start = step_index == 0
        noise = current.noise + self.min_relative_noise * current.cost
        derivative_sum = jnp.sum(trial.factor + trial.gradient[None, :])
        is_finite = jnp.isfinite(trial.cost + trial.noise + derivative_sum)
        # Upper bounds of the costs are compared, so that large rounding errors are not favored.
        reduction = current.cost + current.noise - trial.cost - trial.noise
        reduction = jnp.where(is_finite, reduction, -jnp.inf)
        # A reduction below the rounding error cannot be measured, so the prediction is used.
        is_below_noise = (jnp.abs(predicted) <= noise) & (reduction >= -noise)
        gain_ratio = jnp.where(is_below_noise, 1, reduction / jnp.maximum(predicted, TINY**2))
        is_accepted = is_finite & (is_start | (gain_ratio > 0))

        nielsen_factor = jnp.maximum(self.min_damping_factor, 1 - (2 * gain_ratio - 1) ** 3)
        damping_factor = jnp.where(is_accepted, nielsen_factor, internal.damping_growth)
        damping = jnp.maximum(internal.damping * damping_factor, self.min_damping)

        progress = (step_index - 1).astype(float) / self.stagnation_growth_steps
        min_reduction = self.stagnation_tolerance * (1 + progress**2) * current.cost + noise
        is_negligible = (jnp.maximum(reduction, jnp.abs(predicted)) <= min_reduction) & ~is_start
        is_overdamped = predicted < self.overdamped_ratio * self.estimate_reduction(state)
        is_damping_falling = damping < self.damping_decrease_ratio * internal.damping
        increment = jnp.int32(~(is_overdamped & is_damping_falling))
        updated = internal._replace(
            damping=jnp.where(is_start, internal.damping, damping),
            damping_growth=jnp.where(is_accepted, self.damping_growth, 2 * internal.damping_growth),
            stagnant_step_count=jnp.where(
                is_negligible, internal.stagnant_step_count + increment, 0
            ),
        )
        return updated, is_accepted
