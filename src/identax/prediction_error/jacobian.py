"""The prediction errors of a model, with their Jacobian."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from identax.common.types import NumericArray
from identax.lti.arma import build_arma_filter, whiten_series
from identax.lti.kalman import compute_kalman_gains, run_kalman_predictor
from identax.lti.modal import build_sections, compute_equilibrium, simulate_sections
from identax.prediction_error.parameters import (
    MAX_NOISE_ORDER,
    Dimensions,
    Parameters,
    append_disturbance,
    build_innovations_model,
)
from identax.prediction_error.records import AlignedRecords

T = TypeVar("T")
Series = Float[Array, "rows outputs"]


class Errors(NamedTuple):
    """The prediction errors, with zeros at missing outputs.

    Attributes:
        residuals: The errors, weighted so that the likelihood depends only on the sum of their
            squares in each output.
        innovations: The errors, weighted so that their variance is that of the innovations.
        simulated: The prediction without the disturbance v.
    """

    residuals: Series
    innovations: Series
    simulated: Series


class ErrorModel(NamedTuple):
    """What the errors depend on, apart from the parameters.

    Attributes:
        perturbation: What the bootstrap adds to the `residuals`.
        state_variances: The prior variance of each disturbance's initial state, relative to that
            of its innovations.
    """

    records: AlignedRecords
    is_coupled: Bool[NumericArray, " sections"]
    radius: Float[NumericArray, ""] | float
    perturbation: Float[NumericArray, "rows outputs"]
    state_variances: Float[NumericArray, " outputs"]


class Linearization(NamedTuple):
    """The errors, and the derivatives of their `residuals`.

    Attributes:
        columns: The derivatives that can be nonzero in each output. A column for a parameter of
            a record holds that of each row's own record.
        indices: The parameter of each column, as an index into the shared parameters followed by
            those of one record.
    """

    errors: Errors
    columns: Float[Array, "rows outputs columns"]
    indices: Int[np.ndarray, "outputs columns"]


def linearize_sparse(
    parameters: Parameters, model: ErrorModel, is_time_varying: bool
) -> Linearization:
    """Linearize the errors for exact regressors, at a cost that is linear in the model's size.

    No section affects another, and neither does an output's disturbance. So one tangent gives the
    derivative with respect to the same parameter in all of them.
    """
    records, sizes = model.records, Dimensions.from_parameters(parameters)
    row_count, output_count = records.outputs.shape
    has_initial_states = sizes.record_count > 1

    def simulate_perturbed(step: Float[Array, "2 parameters"]) -> Array:
        perturbed = parameters._replace(
            reflections=parameters.reflections + step[:, :1],
            G=parameters.G + step[:, None, 1 : 1 + sizes.regressor_count],
            initial_states=parameters.initial_states
            + float(has_initial_states) * step[None, :, -1:],
        )
        return _simulate_states(perturbed, model)

    step_shape = 2, 1 + sizes.regressor_count + has_initial_states
    states, state_tangents = _compute_jvps(simulate_perturbed, step_shape)
    simulated = _compute_outputs(parameters, states, records)
    C, state_tangents = parameters.C[None, :, None], state_tangents[:, None]
    state_columns = jnp.add(*(C[..., k, :] * state_tangents[..., k, :] for k in range(2)))
    ones = jnp.ones((row_count, 2))
    regressors = (
        states.reshape(row_count, -1),
        records.regressors[:, : sizes.input_count],
        ones,
        records.times[:, None],
    )
    regressors = jnp.hstack(regressors)[:, None].repeat(output_count, axis=1)
    columns = jnp.concatenate([state_columns.reshape(row_count, output_count, -1), regressors], 2)

    def whiten_perturbed(step: Float[Array, "3 noise_order"]) -> tuple[Array, tuple]:
        arma = build_arma_filter(
            parameters.noise + step[:2, :, None], records.pattern, is_time_varying
        )
        initial_states = parameters.noise_states + step[2:, :, None]
        disturbance = (records.outputs - simulated)[..., None]
        innovations = whiten_series(arma, records.pattern, disturbance, initial_states)[..., 0]
        weights = _compute_mean_deviations(arma.scales, records.pattern.is_observed)
        return innovations * weights, (arma, innovations, weights)

    (residuals, (arma, innovations, weights)), (noise_columns, _) = _compute_jvps(
        whiten_perturbed, (3, MAX_NOISE_ORDER)
    )
    columns = whiten_series(arma, records.pattern, columns, jnp.zeros_like(parameters.noise_states))
    columns = jnp.concatenate([-weights[..., None] * columns, noise_columns.mT], axis=2)
    return Linearization(
        Errors(residuals + model.perturbation, innovations, simulated),
        columns,
        _index_sparse_columns(sizes),
    )


def linearize_exact(parameters: Parameters, model: ErrorModel) -> Linearization:
    """Linearize the errors of the Kalman filter, which is exact with any value missing."""
    records, sizes = model.records, Dimensions.from_parameters(parameters)
    one_record = dataclasses.replace(sizes, record_count=1)

    def predict_perturbed(step: Array) -> tuple[Array, Array]:
        perturbed = jax.tree.map(jnp.add, parameters, one_record.unpack_vector(step))
        return _run_kalman_filter(perturbed, model)

    (residuals, innovations), (columns, _) = _compute_jvps(predict_perturbed, (one_record.size,))
    simulated = _compute_outputs(parameters, _simulate_states(parameters, model), records)
    indices = np.tile(np.arange(one_record.size), (sizes.output_count, 1))
    return Linearization(
        Errors(residuals + model.perturbation, innovations, simulated), columns.mT, indices
    )


def _compute_jvps(function: Callable[[Array], T], shape: tuple[int, ...]) -> tuple[T, T]:
    """Return a function's value at zero, and its derivatives, which are stacked on axis 1."""
    tangents = np.eye(math.prod(shape)).reshape(-1, *shape)
    return jax.vmap(lambda x: jax.jvp(function, (jnp.zeros(shape),), (x,)), 0, (None, 1))(tangents)


def _compute_initial_states(
    parameters: Parameters, model: ErrorModel
) -> Float[Array, "records 2 sections"]:
    sections = build_sections(parameters.reflections, model.is_coupled, model.radius, jnp)
    forcing = jnp.einsum("asq,rq->ras", parameters.G, model.records.steady_regressors)
    return jnp.add(parameters.initial_states, compute_equilibrium(sections, forcing, jnp))


def _simulate_states(parameters: Parameters, model: ErrorModel) -> Float[Array, "rows 2 sections"]:
    pattern = model.records.pattern
    return simulate_sections(
        jnp.asarray(build_sections(parameters.reflections, model.is_coupled, model.radius, jnp)),
        jnp.einsum("tq,asq->tas", model.records.regressors, parameters.G),
        _compute_initial_states(parameters, model),
        pattern.is_start,
        pattern.record_indices,
    )


def _compute_trends(parameters: Parameters, records: AlignedRecords) -> Series:
    indices = records.pattern.record_indices
    return parameters.baselines[indices] + parameters.drifts[indices] * records.times[:, None]


def _compute_outputs(parameters: Parameters, states: Array, records: AlignedRecords) -> Series:
    inputs = records.regressors[:, : parameters.D.shape[1]]
    response = jnp.einsum("tas,ias->ti", states, parameters.C) + inputs @ parameters.D.T
    return response + parameters.offsets[None] + _compute_trends(parameters, records)


def _compute_mean_deviations(
    scales: Series, is_observed: NumericArray
) -> Float[Array, "1 outputs"]:
    """Return the geometric mean of 1 / `scales`, which stands for the likelihood's determinant."""
    log_sum = jnp.log(jnp.where(is_observed, scales, 1)).sum(axis=0, keepdims=True)
    return jnp.exp(-log_sum / jnp.maximum(is_observed.sum(0, float, keepdims=True), 1))


def _run_kalman_filter(parameters: Parameters, model: ErrorModel) -> tuple[Series, Series]:
    """Return the `residuals` and the `innovations`."""
    records, pattern = model.records, model.records.pattern
    record_count, output_count = parameters.drifts.shape
    plant = build_innovations_model(parameters, model.is_coupled, model.radius, jnp)
    # The trends are known inputs, which reach the states through K as a part of the outputs.
    plant = plant._replace(
        B=jnp.hstack([plant.B, plant.K]),
        D=jnp.hstack([plant.D, np.eye(output_count)]),
        covariance=jnp.diag(jnp.exp(parameters.log_variances)),
    )
    u = jnp.hstack(
        [records.regressors[:, : parameters.D.shape[1] + 1], _compute_trends(parameters, records)]
    )
    pattern = pattern._replace(
        input_variances=jnp.pad(pattern.input_variances, ((0, 0), (0, 1 + output_count)))
    )
    system = append_disturbance(plant, parameters.noise, jnp)
    states = _compute_initial_states(parameters, model), parameters.noise_states
    initial_states = jnp.hstack([state.reshape(record_count, -1) for state in states])

    gains = compute_kalman_gains(system, pattern, jnp.zeros((1, *system.A.shape)))
    prediction = run_kalman_predictor(system, gains, pattern, u, records.outputs, initial_states)
    scales = jnp.diagonal(gains.whitening, axis1=1, axis2=2)
    errors = prediction.whitened_errors
    return (
        errors * _compute_mean_deviations(scales, pattern.is_observed),
        errors * jnp.exp(parameters.log_variances / 2)[None],
    )


def _index_sparse_columns(sizes: Dimensions) -> Int[np.ndarray, "outputs columns"]:
    """Return the parameter of each column of `linearize_sparse`."""
    index = sizes.unpack_vector(np.arange(sizes.size))
    state_fields = [index.reflections[:, None], index.G.swapaxes(1, 2)]
    state_fields += [index.initial_states[0][:, None]] * (sizes.record_count > 1)
    state_indices = np.concatenate(state_fields, axis=1).ravel()
    own_fields = index.C, index.D, index.offsets, index.baselines[0], index.drifts[0]
    own_fields += index.noise.transpose(2, 0, 1), index.noise_states[0].T
    own_indices = [field.reshape(sizes.output_count, -1) for field in own_fields]
    return np.hstack([np.tile(state_indices, (sizes.output_count, 1)), *own_indices])
