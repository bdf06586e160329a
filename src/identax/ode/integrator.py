"""The step loop through a grid of times, for a state and its sensitivities as one system.

It replaces `diffeqsolve`, which takes three times as long to compile, contains host callbacks, and
fixes its tolerances and step limit before it starts.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from identax._jax.internals import unvmap_any
from identax.common.types import NumericArray
from identax.ode.fields import (
    AugmentedState,
    VectorField,
)
from identax.ode.jump_handling import AcceptedStep, JumpHandler, JumpOutcome, JumpState
from identax.ode.method import SolverChoice
from identax.ode.solvers import Solver, SolverStep, StepProblem
from identax.ode.state_switches import StepResolution
from identax.ode.step_control import (
    ErrorScale,
    IntegratorOptions,
    Restart,
    compute_time_margin,
    compute_time_resolution,
)
from identax.ode.switches import Modes


class IntegrationResult(NamedTuple):
    """The outcome of one integration.

    Attributes:
        values: The augmented state at each time of the grid; NaN from where the run failed.
        steps: The number of attempted steps.
        min_relative_magnitudes: How far each state decayed, as a fraction of its earlier maximum.
        max_magnitudes: The largest magnitude of each state at the end of a step.
    """

    values: Float[Array, "times states columns"]
    steps: Array
    min_relative_magnitudes: Float[Array, " states"]
    max_magnitudes: Float[Array, " states"]

    @property
    def is_complete(self) -> Array:
        return jnp.isfinite(self.values[-1]).all()


def integrate_adaptive(
    field: VectorField,
    times: Float[NumericArray, " times"],
    y0: Float[NumericArray, "states columns"],
    zoh_inputs: PyTree,
    args: PyTree,
    scale: ErrorScale,
    options: IntegratorOptions,
    *,
    stiff: bool = False,
    method: SolverChoice | None = None,
) -> IntegrationResult:
    """Integrate from `times[0]` through increasing times, which may repeat.

    Row k of `zoh_inputs` applies from `times[k]` to the next time. `stiff` selects the implicit
    solver of `method`.

    Under `vmap` the batch elements share one loop, and finished ones write to an extra row. JAX's
    own masking would copy every sample at every step.
    """
    times, y0, method = jnp.asarray(times), jnp.asarray(y0), method or SolverChoice()
    loop = _StepLoop(field, method, stiff, times, y0, zoh_inputs, args, scale, options)
    final_state = lax.while_loop(
        lambda state: unvmap_any(state.is_running), loop.attempt_step, loop.create_initial_state()
    )
    return final_state.result._replace(values=final_state.result.values[:-1])


class _LoopState(NamedTuple):
    """The state between steps.

    Attributes:
        time_offset: The time since `t`, which implicit steps shorter than the resolution of time
            accumulate.
        unresolved_error: The sum that `StepController.max_unresolved_error` limits.
    """

    t: Array
    time_offset: Array
    y: AugmentedState
    step_size: Array
    next_output_index: Array
    is_running: Array
    unresolved_error: Array
    restart: Restart
    solver_state: PyTree
    jump_state: JumpState | None
    result: IntegrationResult


class _StepInterval(NamedTuple):
    """The interval of time of one step.

    Attributes:
        size: The step size. It is below `end − start` if several steps cover the interval.
        requested_size: The step size before it was shortened to a switch or a time of the grid.
        is_below_resolution: Whether the interval is the shortest resolved one. f is then evaluated
            at its midpoint, since rounded stage times would act as noise.
        ends_at_sample: Whether `end` is a time of the grid that the step may not pass.
    """

    start: Array
    end: Array
    size: Array
    requested_size: Array
    is_below_resolution: Array
    is_min_step: Array
    reaches_end: Array
    ends_at_sample: Array
    span: Array

    @property
    def midpoint(self) -> Array:
        return self.start + (self.end - self.start) / 2

    def get_stage_time(self, offset: ArrayLike) -> Array:
        """Return a time just inside the step, so that a jump at either end causes no error."""
        latest = self.end - compute_time_margin(self.end, self.span)
        earliest = self.start + compute_time_margin(self.start, self.span)
        time = jnp.maximum(jnp.minimum(self.start + offset, latest), earliest)
        return jnp.where(self.is_below_resolution, self.midpoint, time)


@dataclasses.dataclass(frozen=True)
class _StepLoop:
    """The arguments of `integrate_adaptive`, and the body of its loop."""

    field: VectorField
    method: SolverChoice
    stiff: bool
    times: Array
    y0: AugmentedState
    zoh_inputs: PyTree
    args: PyTree
    scale: ErrorScale
    options: IntegratorOptions

    @property
    def solver(self) -> Solver:
        return self.method.implicit_solver if self.stiff else self.method.explicit_solver

    @property
    def interpolates(self) -> bool:
        return self.method.interpolate and self.solver.has_dense_output

    @property
    def span(self) -> Array:
        return self.times[-1] - self.times[0]

    def create_initial_state(self) -> _LoopState:
        y0, options, zero = self.y0, self.options, jnp.zeros(())
        values = jnp.full((len(self.times) + 1, *y0.shape), jnp.nan).at[0].set(y0)
        starts_small = self.stiff | jnp.isfinite(options.max_step_size)
        first_step_size = jnp.where(starts_small, options.first_step_size, jnp.inf)
        jump_handler = JumpHandler(self.field, self._get_field_args(0), self.span)
        return _LoopState(
            t=self.times[0],
            time_offset=zero,
            y=y0,
            step_size=jnp.minimum(self.span, first_step_size),
            next_output_index=jnp.array(1),
            is_running=jnp.asarray(options.max_steps) > 0,
            unresolved_error=zero,
            restart=Restart(jnp.array(-jnp.inf), zero),
            solver_state=self.solver.init(y0),
            jump_state=jump_handler.create_initial_state(self.times[0], y0),
            result=IntegrationResult(values, jnp.array(0), jnp.ones(len(y0)), jnp.abs(y0[:, 0])),
        )

    def attempt_step(self, state: _LoopState) -> _LoopState:
        field, controller, tolerance = self.field, self.method.controller, self.options.tolerance
        field_args = self._get_field_args(state.next_output_index - 1)
        # With `jit`, all calls share one trace.
        compute_modes = jax.jit(lambda t, x: field.compute_modes(t, x, *field_args), inline=True)
        interval, restart = self._plan_step(state, compute_modes)

        def compute_error_norm(error: AugmentedState, y1: AugmentedState) -> Array:
            errors = jnp.abs(error) / self._compute_error_weights(state, y1) + 0 * y1
            return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()

        term = diffrax.ODETerm(lambda t, y, args: field(interval.get_stage_time(t), y, *args))
        problem = StepProblem(
            term,
            interval.size,
            state.y,
            field_args,
            jacobian=lambda t, y, args: field.compute_jacobian(
                interval.get_stage_time(t), y, *args
            ),
            error_norm=lambda error, y1: compute_error_norm(error, y1) / tolerance,
        )
        step = self.solver.step(problem, state.solver_state)
        error = compute_error_norm(step.error, step.y1)
        is_accurate = error <= tolerance
        step_factor = controller.compute_step_factor(
            error, tolerance, self.solver.get_error_order(term)
        )
        if resolution := self._check_state_switches(state, interval, step, compute_modes):
            is_accurate &= resolution.is_resolved | interval.is_below_resolution
            step_factor = jnp.minimum(step_factor, resolution.max_step_factor)

        # A step that cannot shrink is accepted, as long as the sum of such errors is small.
        is_final = is_accurate | interval.is_min_step
        unresolved_error = jnp.where(is_accurate, 0, error)
        if self.method.is_time_dependent:
            unresolved_error += lax.cond(
                unvmap_any(interval.is_below_resolution),
                lambda: compute_error_norm(
                    self._estimate_midpoint_error(problem, interval), step.y1
                ),
                lambda: jnp.zeros(()),
            )
        unresolved_error = state.unresolved_error + jnp.where(is_final, unresolved_error, 0)
        has_failed = unresolved_error > controller.max_unresolved_error
        is_accepted = state.is_running & is_final & ~has_failed
        step_size = _propose_step_size(interval, restart, step_factor, is_accepted)

        advances, jump_state = is_accepted & interval.reaches_end, state.jump_state
        if jump_state is not None:
            jump, step = self._cross_jump(jump_state, state, interval, step, is_accepted)
            interval, jump_state = interval._replace(end=jump.t), jump.state
            step_size = jnp.minimum(step_size, jump.max_step_size)
            advances = (advances | jump.has_crossed) & ~jump.has_failed
            has_failed |= jump.has_failed
        next_output_index, values = self._record_samples(state, interval, step, advances)
        t, y = jnp.where(advances, interval.end, state.t), jnp.where(is_accepted, step.y1, state.y)
        time_offset = state.time_offset + jnp.where(is_accepted, interval.size, 0)
        result = self._update_result(state, y, is_accepted)._replace(values=values)
        is_unfinished = next_output_index < len(self.times)
        has_steps_left = self._has_steps_left(result.steps - next_output_index, t)
        return _LoopState(
            t=t,
            time_offset=jnp.where(advances, 0, time_offset),
            y=y,
            step_size=step_size,
            next_output_index=next_output_index,
            is_running=state.is_running & is_unfinished & ~has_failed & has_steps_left,
            unresolved_error=unresolved_error,
            restart=restart,
            solver_state=jax.tree.map(
                partial(jnp.where, is_accepted), step.solver_state, state.solver_state
            ),
            jump_state=jump_state,
            result=result,
        )

    def _cross_jump(
        self,
        jump_state: JumpState,
        state: _LoopState,
        interval: _StepInterval,
        step: SolverStep,
        is_accepted: Array,
    ) -> tuple[JumpOutcome, SolverStep]:
        """End the step after its first jump, if it has one. The solver restarts there."""
        end = jnp.where(interval.reaches_end, interval.end, interval.start)
        weights = self._compute_error_weights(state, step.y1)[:, 0]
        accepted = AcceptedStep(
            interval.start, end, interval.size, step.y1, step.interpolation.evaluate, weights
        )
        handler = JumpHandler(
            self.field, self._get_field_args(state.next_output_index - 1), self.span
        )
        jump = handler.end_step(jump_state, accepted, is_accepted)
        solver_state = jax.tree.map(
            partial(jnp.where, jump.has_crossed), self.solver.init(jump.y), step.solver_state
        )
        return jump, step._replace(y1=jump.y, solver_state=solver_state)

    def _get_field_args(self, row: Array | int) -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda rows: rows[row], self.zoh_inputs), self.args

    def _plan_step(
        self, state: _LoopState, compute_modes: Callable[[Array, Array], Modes]
    ) -> tuple[_StepInterval, Restart]:
        controller, t, span = self.method.controller, state.t, self.span
        stop = self.times[-1] if self.interpolates else self.times[state.next_output_index]
        resolution = compute_time_resolution(t, span)
        min_size = resolution * (controller.min_implicit_step_fraction if self.stiff else 1)
        requested = jnp.maximum(jnp.minimum(state.step_size, self.options.max_step_size), min_size)
        is_below_resolution = (requested <= resolution) | (state.time_offset > 0)
        end = jnp.minimum(t + jnp.where(is_below_resolution, resolution, requested), stop)
        end, restart = controller.end_step_at_switch(
            lambda time: compute_modes(time, state.y[:, :1]).time, t, end, span, state.restart
        )
        remaining = end - t - state.time_offset
        reaches_end = ~is_below_resolution | (requested >= remaining) | (not self.stiff)
        interval = _StepInterval(
            start=t,
            end=end,
            size=jnp.where(reaches_end, remaining, requested),
            requested_size=requested,
            is_below_resolution=is_below_resolution,
            is_min_step=requested <= min_size,
            reaches_end=reaches_end,
            ends_at_sample=end == stop,
            span=span,
        )
        return interval, restart

    def _has_left_zero(self, state: _LoopState) -> Array:
        """Return which states have been significant, so that a small value is a decay."""
        threshold = self.method.controller.absolute_error_fraction * self.scale.rows
        return (state.result.max_magnitudes >= threshold) | (self.y0[:, 0] != 0)

    def _compute_error_weights(self, state: _LoopState, y1: AugmentedState) -> AugmentedState:
        rows = jnp.maximum(state.result.max_magnitudes, self.scale.rows)
        return self.method.controller.compute_error_weights(
            jnp.maximum(jnp.abs(state.y), jnp.abs(y1)),
            self.scale._replace(rows=rows),
            self._has_left_zero(state) & self.options.relative_error_mask,
        )

    def _check_state_switches(
        self,
        state: _LoopState,
        interval: _StepInterval,
        step: SolverStep,
        compute_modes: Callable[[Array, Array], Modes],
    ) -> StepResolution | None:
        """Return whether the step resolves the switches in the state, or None if f has none."""
        indicators = jax.eval_shape(compute_modes, state.t, state.y[:, :1]).state
        if not any(vector.size for vector in indicators):
            return None
        interpolation = jax.tree.map(
            lambda leaf: leaf[..., :1] if jnp.shape(leaf)[-2:] == state.y.shape else leaf,
            step.interpolation,
        )
        return self.method.controller.state_switch_monitor.check_step(
            lambda fraction, x: (
                compute_modes(interval.get_stage_time(fraction * interval.size), x).state
            ),
            interpolation.evaluate,
            self._compute_error_weights(state, step.y1)[:, :1],
            self.options.tolerance,
        )

    def _estimate_midpoint_error(
        self, problem: StepProblem, interval: _StepInterval
    ) -> AugmentedState:
        """Return the error h³ f″/24 of evaluating f at the midpoint of an unresolved interval."""
        spacing = 3 / 8  # As a fraction of the interval. It keeps the samples inside the margins.
        midpoint = interval.midpoint
        offset = (midpoint + spacing * (interval.end - interval.start)) - midpoint
        times = jnp.stack([midpoint - offset, midpoint, midpoint + offset])
        early, middle, late = jax.vmap(lambda t: self.field(t, problem.y0, *problem.args))(times)
        error = interval.size * (early - 2 * middle + late) / (24 * spacing**2)
        return jnp.where(interval.is_below_resolution & (interval.size > 0), error, 0)

    def _record_samples(
        self, state: _LoopState, interval: _StepInterval, step: SolverStep, advances: Array
    ) -> tuple[Array, Array]:
        """Write the samples up to the end of the step. Return the next index and all values."""
        times, extra_row = self.times, len(self.times)

        def is_passed(index: Array) -> Array:
            return advances & (index < len(times)) & (times[index] <= interval.end)

        def record_sample(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index, values = carry
            sample = step.y1
            if self.interpolates:
                fraction = (times[index] - interval.start) / interval.size
                interpolated = step.interpolation.evaluate(fraction)
                is_at_end = (times[index] == interval.end) | (state.time_offset > 0)
                sample = jnp.where(is_at_end, step.y1, interpolated)
            row = jnp.where(is_passed(index), index, extra_row)
            values = lax.dynamic_update_index_in_dim(values, sample, row, 0)
            return index + is_passed(index).astype(int), values

        initial = state.next_output_index, state.result.values
        return lax.while_loop(lambda carry: unvmap_any(is_passed(carry[0])), record_sample, initial)

    def _update_result(
        self, state: _LoopState, y: AugmentedState, is_accepted: Array
    ) -> IntegrationResult:
        result = state.result
        magnitudes = jnp.maximum(jnp.abs(state.y[:, 0]), jnp.abs(y[:, 0]))
        relative = magnitudes / jnp.maximum(result.max_magnitudes, self.scale.rows)
        relative = jnp.where(is_accepted & self._has_left_zero(state), relative, 1)
        return result._replace(
            steps=result.steps + state.is_running.astype(int),
            min_relative_magnitudes=jnp.minimum(result.min_relative_magnitudes, relative),
            max_magnitudes=jnp.maximum(result.max_magnitudes, magnitudes),
        )

    def _has_steps_left(self, step_count: Array, t: Array) -> Array:
        max_steps = jnp.asarray(self.options.max_steps, float)
        if not self.stiff:
            prorated_steps = max_steps * (t - self.times[0]) / self.span
            max_steps = jnp.minimum(self.method.controller.trial_steps + prorated_steps, max_steps)
        return (step_count.astype(float) < max_steps) | (self.span == 0)


def _propose_step_size(
    interval: _StepInterval, restart: Restart, step_factor: Array, is_accepted: Array
) -> Array:
    """Return the next step size.

    A step that was shortened to a switch or a time of the grid says little about the next, so the
    requested size is kept, unless the solver is restarting.
    """
    proposal, requested = interval.size * step_factor, interval.requested_size
    is_restarting = interval.start == restart.t
    planned = jnp.where(is_restarting, jnp.minimum(requested, restart.step_size), requested)
    is_shortened = jnp.where(
        interval.is_below_resolution,
        interval.size < requested,
        interval.end < interval.start + requested,
    )
    keeps_plan = is_accepted & is_shortened & (interval.ends_at_sample | ~is_restarting)
    return jnp.where(keeps_plan, jnp.maximum(proposal, planned), proposal)
