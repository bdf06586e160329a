"""The right-hand side that the integrator steps, and its extension by forward sensitivities."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from identax.ode.jump_system import JumpSystem
from identax.ode.switches import Modes

# The first column is the state. The other columns are its sensitivities.
AugmentedState = Float[Array, "states columns"]
# A function of the model's state and of `JumpSystem.arguments`, which returns a state.
StateMap = Callable[[Array, PyTree], Array]


class VectorField(Protocol):
    """A hashable right-hand side. `zoh_inputs` change at the grid times; `args` are constant."""

    def __call__(
        self, t: Array, y: AugmentedState, zoh_inputs: PyTree, args: PyTree, /
    ) -> AugmentedState: ...

    def compute_jacobian(
        self, t: Array, y: AugmentedState, zoh_inputs: PyTree, args: PyTree, /
    ) -> Array:
        """Return ∂f/∂x, which is the Jacobian of every column."""
        ...

    def compute_modes(
        self, t: Array, y: AugmentedState, zoh_inputs: PyTree, args: PyTree, /
    ) -> Modes:
        """Return the values that locate the switches of f. Only `y[:, 0]` is read."""
        ...

    def create_jump_system(
        self, state_count: int, arguments: PyTree, is_perturbed: PyTree, /
    ) -> JumpSystem:
        """Return the underlying model. The last two arguments are like `(zoh_inputs, args)`."""
        ...

    def map_state(
        self, function: StateMap, y: AugmentedState, arguments: PyTree, /
    ) -> AugmentedState:
        """Apply `function` to the state, and its derivatives to the sensitivities."""
        ...


@dataclasses.dataclass(frozen=True)
class ForwardSensitivityField:
    """A field together with its variational equations, Ṡ = (∂f/∂x) S + ∂f/∂θ.

    Differentiating a solver instead would exclude S from the error control: from a steady state
    the steps would be long, and S wrong. The arguments are `(args, seeds)`, where `seeds` is a
    pytree like `(zoh_inputs, args)` of ∂/∂θ along a last axis, and None where that is zero.
    """

    field: VectorField
    direction_count: int

    def __call__(
        self, t: Array, y: AugmentedState, zoh_inputs: PyTree, args: PyTree
    ) -> AugmentedState:
        return self._differentiate_map(
            lambda state, arguments: self.field(t, state, *arguments), y, (zoh_inputs, args)
        )

    def map_state(self, function: StateMap, y: AugmentedState, arguments: PyTree) -> AugmentedState:
        return self._differentiate_map(partial(self.field.map_state, function), y, arguments)

    def create_jump_system(
        self, state_count: int, arguments: PyTree, is_perturbed: PyTree
    ) -> JumpSystem:
        zoh_inputs, (field_args, seeds) = arguments
        is_seeded = jax.tree.map(lambda seed: seed is not None, seeds, is_leaf=_is_none)
        is_perturbed = jax.tree.map(
            operator.or_,
            jax.tree.broadcast(is_seeded, (zoh_inputs, field_args)),
            (is_perturbed[0], is_perturbed[1][0]),
        )
        system = self.field.create_jump_system(state_count, (zoh_inputs, field_args), is_perturbed)
        return dataclasses.replace(system, order=system.order + 1)

    def _differentiate_map(self, function: StateMap, y: AugmentedState, arguments: PyTree) -> Array:
        zoh_inputs, (field_args, seeds) = arguments
        blocks = y.reshape(len(y), -1, 1 + self.direction_count)
        value, variation = compute_directional_derivatives(
            function, (blocks[..., 0], (zoh_inputs, field_args)), (blocks[..., 1:], seeds)
        )
        return jnp.concatenate([value[..., None], variation], axis=-1).reshape(-1, y.shape[1])

    def compute_jacobian(
        self, t: Array, y: AugmentedState, zoh_inputs: PyTree, args: PyTree
    ) -> Array:
        return self.field.compute_jacobian(
            t, y[:, :: 1 + self.direction_count], zoh_inputs, args[0]
        )

    def compute_modes(self, t: Array, y: AugmentedState, zoh_inputs: PyTree, args: PyTree) -> Modes:
        return self.field.compute_modes(t, y[:, :: 1 + self.direction_count], zoh_inputs, args[0])


def compute_directional_derivatives(
    function: Callable[..., PyTree], args: tuple[PyTree, ...], seeds: tuple[PyTree, ...]
) -> tuple[PyTree, PyTree]:
    """Return `function(*args)`, and its derivatives along the last axis of `seeds`.

    This is `jacfwd` with other directions than the identity, so ∂f/∂x is never formed.
    """
    leaves, structure = jax.tree.flatten(args)
    seed_leaves = jax.tree.leaves(jax.tree.broadcast(seeds, args, _is_none), _is_none)
    nonzero_seeds = {index: seed for index, seed in enumerate(seed_leaves) if seed is not None}
    seeded_leaves = {index: leaves[index] for index in nonzero_seeds}

    def evaluate_at(replacements: dict[int, Array]) -> Array:
        new_leaves = [replacements.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*structure.unflatten(new_leaves))

    def differentiate_along(seed: dict[int, Array]) -> tuple[Array, Array]:
        return jax.jvp(evaluate_at, (seeded_leaves,), (seed,))

    return jax.vmap(differentiate_along, in_axes=-1, out_axes=(None, -1))(nonzero_seeds)


def _is_none(leaf: object) -> bool:
    return leaf is None
