"""The part of the step loop that ends an accepted step at its first jump, and crosses that."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from identax._jax.internals import unvmap_any
from identax.ode.crossings import CrossingPlanner, cross_surface
from identax.ode.fields import AugmentedState, VectorField
from identax.ode.jump_system import JumpSystem, Point
from identax.ode.step_control import compute_time_margin, compute_time_resolution


class JumpState(NamedTuple):
    """What the loop carries between steps.

    Attributes:
        branches: The branch of each switch.
        latest_time: The time of the latest crossing.
        crossing_count: The number of consecutive crossings without progress in time.
        has_rebounded: The switches from which a reset has turned the state back at those.
    """

    branches: Float[Array, " switches"]
    latest_time: Float[Array, ""]
    crossing_count: Int[Array, ""]
    has_rebounded: Bool[Array, " switches"]


class AcceptedStep(NamedTuple):
    """A step from `start` to `end`.

    Attributes:
        interpolate: Maps a fraction of the step to the augmented state.
        error_weights: The magnitude of each state that the tolerance is relative to.
    """

    start: Array
    end: Array
    size: Array
    y1: AugmentedState
    interpolate: Callable[[Array], AugmentedState]
    error_weights: Float[Array, " states"]


class JumpOutcome(NamedTuple):
    """The end of a step, after any crossing. `has_failed` is true for chattering."""

    t: Array
    y: AugmentedState
    state: JumpState
    max_step_size: Array
    has_crossed: Bool[Array, ""]
    has_failed: Bool[Array, ""]


@dataclasses.dataclass(frozen=True)
class JumpHandler:
    """The jumps of a field, for one row of its inputs.

    Attributes:
        arguments: `(zoh_inputs, args)` of the field.
        bisection_count: It finds a fraction of the step to the precision of float64.
        rebound_step_fraction: The step after a rebound is at most this fraction of the time since
            the previous crossing, so that the interpolant resolves a shorter bounce.
        min_progress: The fraction of `span` below which two crossings are at one time.
        max_crossing_count: A switch chatters after this many crossings at one time, besides one
            for each switch. After a rebound, the next crossing at that time is chattering.
    """

    field: VectorField
    arguments: PyTree
    span: Array
    planner: CrossingPlanner = dataclasses.field(default_factory=CrossingPlanner)
    bisection_count: int = 52
    rebound_step_fraction: float = 0.1
    min_progress: float = 1e-9
    max_crossing_count: int = 200

    def create_initial_state(self, t: Array, y: AugmentedState) -> JumpState | None:
        """Return None if no jump changes the state or a sensitivity."""
        system = self._create_system(y)
        point = self._pack_point(system, t, y)
        if not jax.eval_shape(system.compute_surfaces, point).branches.size:
            return None
        branches = system.compute_surfaces(point).branches
        return JumpState(branches, jnp.asarray(t), jnp.array(0), jnp.zeros(len(branches), bool))

    def end_step(self, state: JumpState, step: AcceptedStep, is_accepted: Array) -> JumpOutcome:
        system = self._create_system(step.y1)
        branches = system.compute_surfaces(self._pack_point(system, step.end, step.y1)).branches
        has_crossed = is_accepted & (branches != state.branches).any()
        unchanged = JumpOutcome(
            step.end, step.y1, state, jnp.array(jnp.inf), jnp.array(False), jnp.array(False)
        )

        def cross_first_surface() -> JumpOutcome:
            outcome = self._cross_first_surface(system, state, step, branches)
            return jax.tree.map(partial(jnp.where, has_crossed), outcome, unchanged)

        return lax.cond(unvmap_any(has_crossed), cross_first_surface, lambda: unchanged)

    def _create_system(self, y: AugmentedState) -> JumpSystem:
        is_perturbed = jax.tree.map(lambda _: False, self.arguments)
        return self.field.create_jump_system(len(y), self.arguments, is_perturbed)

    def _pack_point(self, system: JumpSystem, t: Array, y: AugmentedState) -> Point:
        """Return the point just after `t`, so that a sample at the time of a jump follows it."""
        later = t + compute_time_margin(t, self.span)
        return system.pack_point(later, y[:, 0], system.arguments)

    def _cross_first_surface(
        self, system: JumpSystem, state: JumpState, step: AcceptedStep, end_branches: Array
    ) -> JumpOutcome:
        def get_time(fraction: Array) -> Array:
            return step.start + fraction * (step.end - step.start)

        def interpolate_point(fraction: Array) -> Point:
            return self._pack_point(system, get_time(fraction), step.interpolate(fraction))

        def bisect_bracket(
            _: Array, bracket: tuple[Array, Array, Array]
        ) -> tuple[Array, Array, Array]:
            lower, upper, upper_branches = bracket
            middle = (lower + upper) / 2
            branches = system.compute_surfaces(interpolate_point(middle)).branches
            is_past = (branches != state.branches).any()
            return (
                jnp.where(is_past, lower, middle),
                jnp.where(is_past, middle, upper),
                jnp.where(is_past, branches, upper_branches),
            )

        initial = jnp.zeros(()), jnp.ones(()), end_branches
        lower, upper, branches = lax.fori_loop(0, self.bisection_count, bisect_bracket, initial)
        bracket = jax.vmap(interpolate_point)(jnp.stack([lower, upper]))
        no_arguments = jax.tree.map(jnp.zeros_like, system.arguments)
        crossing = self.planner.plan_crossing(
            system,
            bracket,
            jnp.stack([state.branches, branches]),
            system.pack_point(step.size, step.error_weights, no_arguments),
            self.span,
        )

        def cross_state(x: Array, arguments: PyTree) -> Array:
            point = system.pack_point(bracket[1, 0], x, arguments)
            return system.get_state(cross_surface(system, crossing, point))

        y = self.field.map_state(cross_state, step.interpolate(upper), self.arguments)
        t = get_time(upper)
        t = jnp.where(step.end - t < compute_time_resolution(t, self.span), step.end, t)
        has_progress = t - state.latest_time >= self.min_progress * self.span
        crossing_count = jnp.where(has_progress, 0, state.crossing_count) + 1
        has_rebounded = state.has_rebounded & ~has_progress
        has_failed = (
            (crossing_count > self.max_crossing_count + len(branches))
            | (has_rebounded & (branches != state.branches)).any()
            | crossing.has_failed
        )
        has_rebounded |= crossing.is_rebound & (jnp.arange(len(branches)) == crossing.switch_index)
        new_state = JumpState(crossing.branches, t, crossing_count, has_rebounded)
        max_step_size = jnp.where(crossing.is_rebound, t - state.latest_time, jnp.inf)
        return JumpOutcome(
            t, y, new_state, self.rebound_step_fraction * max_step_size, jnp.array(True), has_failed
        )
