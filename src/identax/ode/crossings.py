"""The passage of a state and its sensitivities through a jump of f, or through an event.

A perturbed trajectory reaches the surface g = 0 later, by some δ. The map that follows f before the
surface for δ, applies the resets, and follows f after it for −δ, takes δ = 0 on the trajectory
itself. Its derivatives are the jumps of the sensitivities: S⁺ = S⁻ + (f⁻ − f⁺) ∂δ/∂θ without a
reset. Each branch of f is selected by evaluating f slightly to one side of the surface.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from identax.ode.jump_system import JumpSystem, Point

# Two offsets to one side of a surface. The second is twice as far from it as the first.
SideOffsets = Float[Array, "2 variables"]


class Crossing(NamedTuple):
    """What is held fixed when the passage through one surface is differentiated.

    Attributes:
        switch_index: That of the surface.
        is_regular: False if the trajectory grazes the surface.
        before, after: The offsets to both sides of the surface.
        after_reset: The offsets to where the trajectory continues.
        branches: The branches of all switches from now on.
        is_rebound: Whether a reset returns the state to the side from which it came.
        has_failed: Whether the events trigger each other without end.
    """

    switch_index: Int[Array, ""]
    is_regular: Bool[Array, ""]
    before: SideOffsets
    after: SideOffsets
    after_reset: SideOffsets
    branches: Float[Array, " switches"]
    is_rebound: Bool[Array, ""]
    has_failed: Bool[Array, ""]


@dataclasses.dataclass(frozen=True)
class CrossingPlanner:
    """The settings of a passage through a surface.

    Attributes:
        side_offset: The distance of each side from the surface, relative to the terms of g.
        surface_width: A point within this many of those distances is on the surface.
        tie_offset: The relative perturbation that separates two surfaces which merely coincide,
            such as those of two equal durations. Two forms of one surface stay together.
        max_offset_time: If the sides are further apart in time than this fraction of the span, the
            trajectory grazes the surface, and the time of the crossing has no derivative.
        min_rebound_ratio: A reset that reverses ġ to less than this fraction stops the state.
        newton_iterations: Those that find the surface from the perturbed point.
    """

    side_offset: float = 1e-13
    surface_width: float = 10.0
    tie_offset: float = 1e-9
    max_offset_time: float = 1e-4
    min_rebound_ratio: float = 1e-9
    newton_iterations: int = 3

    def plan_crossing(
        self,
        system: JumpSystem,
        bracket: Float[Array, "2 variables"],
        branches: Float[Array, "2 switches"],
        min_magnitudes: Point,
        span: Array,
    ) -> Crossing:
        """Plan the passage through the first of the surfaces that lie within `bracket`.

        Args:
            system: The model.
            bracket: Two adjacent points of the trajectory.
            branches: The branches up to the first point, and those at the second.
            min_magnitudes: The rounding errors of a point are relative to at least these.
            span: The duration of the integration.
        """
        (lower, point), (old_branches, new_branches) = bracket, branches
        velocity, magnitudes = system.compute_velocity(lower), jnp.abs(point) + min_magnitudes
        gradients, distances = jax.jacfwd(
            lambda x: (system.compute_surfaces(x).distances,) * 2, has_aux=True
        )(point)
        gradients = jnp.nan_to_num(gradients, posinf=0, neginf=0)
        speeds = gradients @ velocity
        scales = jnp.abs(gradients) @ magnitudes + jnp.abs(speeds) * magnitudes[0]
        offset_times = self.side_offset * scales / jnp.abs(speeds)
        # Away from its surface, a switch has changed since an input or an earlier one has jumped.
        is_on_surface = jnp.abs(distances) <= self.surface_width * self.side_offset * scales
        is_transversal = (
            (old_branches != new_branches)
            & is_on_surface
            & (offset_times < self.max_offset_time * span)
        )
        index, is_regular = is_transversal.argmax(), is_transversal.any()

        def approach_surface(_: Array, offset: Point) -> Point:
            distance = system.compute_surfaces(point + offset).distances[index]
            return offset - distance / speeds[index] * velocity

        tie_offset = self._separate_ties(gradients, is_transversal) * magnitudes
        center = lax.fori_loop(0, self.newton_iterations, approach_surface, tie_offset)[None]
        sides = np.array([[1.0], [2.0]]) * offset_times[index] * velocity[None]
        before = jnp.where(is_regular, center - sides, (lower - point)[None])
        after = after_reset = jnp.where(is_regular, center + sides, 0)
        reset_point, firing_count = system.fire_events(point, before[0], after[0])
        if system.events is not None:
            # An offset in the other variables could reverse a slow rebound.
            offset = jnp.where(gradients[index] != 0, after[0], 0)
            reset_speed = gradients[index] @ system.compute_velocity(reset_point + offset)
            is_reversed = reset_speed / speeds[index] < -self.min_rebound_ratio
            after_reset = jnp.where(is_regular & (firing_count > 0) & is_reversed, before, after)

        points = jnp.stack([point + before[0], point + after[0], reset_point + after_reset[0]])
        first, second, last = jax.vmap(system.compute_surfaces)(points).branches
        is_handled = (first != second) | (second != last)
        is_handled |= is_regular & (np.arange(len(first)) == index)
        return Crossing(
            index,
            is_regular,
            before,
            after,
            after_reset,
            jnp.where(is_handled, last, jnp.where(is_transversal, old_branches, new_branches)),
            is_regular & (second != last)[index],
            firing_count >= system.max_firing_count,
        )

    def _separate_ties(
        self, gradients: Float[Array, "switches variables"], is_crossed: Bool[Array, " switches"]
    ) -> Point:
        """Return a relative perturbation of the variables of the surfaces, if there are several."""
        is_used = (is_crossed[:, None] & (gradients != 0)).any(axis=0) & (is_crossed.sum() > 1)
        factors = np.random.default_rng(0).uniform(0.5, 1.5, len(is_used))
        factors[0] = 0  # The time.
        return jnp.where(is_used, self.tie_offset * factors, 0)


def cross_surface(system: JumpSystem, crossing: Crossing, point: Point) -> Point:
    """Return the point after a crossing. Its first and second derivatives are exact."""
    if not system.order:
        return system.fire_events(point, crossing.before[0], crossing.after[0]).point

    @jax.jit(inline=True)  # All calls share one trace.
    def compute_limit_velocity(point: Point, offsets: SideOffsets) -> Point:
        near, far = jax.vmap(system.compute_velocity)(point[None] + offsets)
        return 2 * near - far

    def advance_point(point: Point, duration: Array, offsets: SideOffsets) -> Point:
        velocity = compute_limit_velocity(point, offsets)
        if system.order > 1:
            velocity = compute_limit_velocity(point + duration / 2 * velocity, offsets)
        return point + duration * velocity

    def compute_distance(point: Point) -> Array:
        return system.compute_surfaces(point).distances[crossing.switch_index]

    fixed_point = lax.stop_gradient(point)
    velocity = compute_limit_velocity(fixed_point, crossing.before)
    speed = jax.jvp(compute_distance, (fixed_point,), (velocity,))[1]
    delay, on_surface = jnp.zeros(()), point
    for _ in range(system.order):  # Each iteration makes one more derivative exact.
        distance = compute_distance(on_surface)
        delay -= jnp.where(crossing.is_regular, (distance - lax.stop_gradient(distance)) / speed, 0)
        on_surface = advance_point(point, delay, crossing.before)
    reset_point = system.fire_events(on_surface, crossing.before[0], crossing.after[0]).point
    return advance_point(reset_point, -delay, crossing.after_reset)
