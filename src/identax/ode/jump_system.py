"""The discontinuities of a model, as functions of one vector of its time, state and arguments."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from identax.ode.events import EventPrograms
from identax.ode.switch_collection import (
    Dependence,
    collect_switches,
    concatenate_raveled,
    may_switch,
)
from identax.symbolic.evaluation import evaluate_as_written, evaluate_program
from identax.symbolic.graph import Program

# The time, the state, and the arguments that have sensitivities.
Point = Float[Array, " variables"]


class Surfaces(NamedTuple):
    """The operations that can jump, in the order of their evaluation.

    Attributes:
        distances: Smooth functions that are zero at the nearest jump.
        branches: Whole numbers that change at each jump.
    """

    distances: Float[Array, " switches"]
    branches: Float[Array, " switches"]


class Firing(NamedTuple):
    """The point after all events at one time, and their number."""

    point: Point
    event_count: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class JumpSystem:
    """A model without its sensitivities. `arguments` is always `(zoh_inputs, args)`.

    Attributes:
        compute_rates: `compute_rates(t, x, arguments)` returns ẋ.
        compute_as_written: The same without the rewriting that prevents overflow.
        compute_model_arguments: Maps `(t, arguments)` to the inputs and the parameters.
        is_perturbed: For each leaf of `arguments`, whether it has a sensitivity.
        order: The highest order of the sensitivities.
        max_firing_count: The limit on events that trigger each other at one time.
    """

    compute_rates: Callable[[Array, Array, PyTree], Array]
    compute_as_written: Callable[[Array, Array, PyTree], Array]
    compute_model_arguments: Callable[[Array, PyTree], tuple[Array, Array]]
    events: EventPrograms | None
    state_count: int
    arguments: PyTree
    is_perturbed: PyTree
    order: int = 0
    max_firing_count: int = 1000

    def pack_point(self, t: Array, x: Array, arguments: PyTree) -> Point:
        return concatenate_raveled([t, x, *self._select_perturbed(arguments)])

    def get_state(self, point: Point) -> Float[Array, " states"]:
        return point[1 : 1 + self.state_count]

    def compute_velocity(self, point: Point) -> Point:
        """Return the time derivative of a point."""
        rates = self.compute_rates(*self._unpack_point(point))
        return jnp.concatenate([jnp.ones(1), rates, jnp.zeros(len(point) - 1 - len(rates))])

    def compute_surfaces(self, point: Point) -> Surfaces:
        """Return the switches of the conditions, and those of f that affect a sensitivity."""
        values = self._unpack_point(point)
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(values)]
        moving, unknown = Dependence.STATE, Dependence.UNKNOWN
        dependences = [moving, moving | unknown]
        dependences += [unknown if x else Dependence.NONE for x in self._perturbed_flags]

        def collect_jumps(function: Callable[..., Array], required: Dependence) -> list:
            closed = jax.make_jaxpr(function)(*values)
            if not may_switch(closed.jaxpr):
                return []
            switches = collect_switches(closed, leaves, dependences)
            return [x for x in switches if x.distance is not None and required in x.dependence]

        switches = collect_jumps(self._compute_conditions, moving) if self.events else []
        switches += collect_jumps(self.compute_as_written, unknown) if self.order else []
        return Surfaces(
            concatenate_raveled([switch.distance for switch in switches]),
            jnp.nan_to_num(concatenate_raveled([switch.branch for switch in switches])),
        )

    def fire_events(self, point: Point, before: Point, after: Point) -> Firing:
        """Apply each event that becomes true between two offsets from `point`, or by a reset."""
        if self.events is None:
            return Firing(point, jnp.array(0))
        resets = [partial(self._apply_reset, program) for program in self.events.resets]

        def find_true_conditions(point: Point) -> Bool[Array, " events"]:
            return self._compute_conditions(*self._unpack_point(point)) != 0

        def is_running(state: tuple[Firing, Array, Array]) -> Array:
            firing, _, is_pending = state
            return is_pending.any() & (firing.event_count < self.max_firing_count)

        def fire_first(state: tuple[Firing, Array, Array]) -> tuple[Firing, Array, Array]:
            firing, was_true, is_pending = state
            index = is_pending.argmax()
            point = lax.switch(index, resets, firing.point)
            is_true = find_true_conditions(point + after)
            is_pending = is_pending.at[index].set(False) | (is_true & ~was_true)
            return Firing(point, firing.event_count + 1), is_true, is_pending

        was_true, is_true = jax.vmap(find_true_conditions)(point[None] + jnp.stack([before, after]))
        initial = Firing(point, jnp.array(0)), is_true, is_true & ~was_true
        return lax.while_loop(is_running, fire_first, initial)[0]

    @property
    def _perturbed_flags(self) -> list[bool]:
        return jax.tree.leaves(self.is_perturbed)

    def _select_perturbed(self, arguments: PyTree) -> list[Array]:
        pairs = zip(jax.tree.leaves(arguments), self._perturbed_flags, strict=True)
        return [jnp.asarray(leaf) for leaf, is_perturbed in pairs if is_perturbed]

    def _unpack_point(self, point: Point) -> tuple[Array, Array, PyTree]:
        leaves, structure = jax.tree.flatten(self.arguments)
        _, unravel = ravel_pytree(self._select_perturbed(self.arguments))
        perturbed = unravel(point[1 + self.state_count :])
        for index, leaf in zip(np.flatnonzero(self._perturbed_flags), perturbed, strict=True):
            leaves[index] = leaf
        return point[0], self.get_state(point), structure.unflatten(leaves)

    def _compute_conditions(self, t: Array, x: Array, arguments: PyTree) -> Array:
        assert self.events is not None
        # The inputs are passed without their dependence on time, since no condition uses them.
        inputs, parameters = self.compute_model_arguments(jnp.zeros(()), arguments)
        return evaluate_as_written(self.events.conditions, t, x, inputs, parameters)

    def _apply_reset(self, program: Program, point: Point) -> Point:
        t, x, arguments = self._unpack_point(point)
        state = evaluate_program(program, t, x, *self.compute_model_arguments(t, arguments))
        return jnp.concatenate([point[:1], state, point[1 + self.state_count :]])
