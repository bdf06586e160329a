"""The uncertainty of a fitted plant's matrices."""

import jax
import numpy as np
import scipy
from jaxtyping import Complex, Float

from identax.inference.covariance import factor_sandwich_covariance
from identax.prediction_error.estimator import Estimator
from identax.prediction_error.fit import Fit
from identax.prediction_error.likelihood import linearize_errors
from identax.prediction_error.parameters import Dimensions, Predictor, pack_parameters
from identax.prediction_error.plant import build_plant_matrices

# Independent perturbations of [A B; C D], of one standard deviation each.
MatrixDeviations = Float[np.ndarray, "deviations states_outputs states_inputs"]

# The imaginary part of f(x + i h d) / h is a derivative without cancellation.
COMPLEX_STEP = 1e-30

_linearize_errors = jax.jit(linearize_errors, static_argnames="kind")


def estimate_matrix_deviations(
    predictor: Predictor, estimator: Estimator, rank_tolerance: float = 1e-9
) -> MatrixDeviations:
    """Return the sandwich estimate, which allows for correlations that the model leaves out."""
    sizes, structure = Dimensions.from_parameters(predictor.parameters), predictor.structure
    model, kind = estimator.build_error_model(predictor), estimator.select_filter(structure)
    errors, columns, indices = jax.device_get(_linearize_errors(predictor.parameters, model, kind))
    pattern = model.records.pattern
    residuals = np.where(pattern.is_observed, errors.residuals, np.nan)
    weights = 1 / np.sqrt(np.nanmean(residuals**2, axis=0) + np.finfo(float).eps ** 2)

    mask = predictor.find_used_parameters()
    mask.C[predictor.find_scale_parameters()] = False
    is_used = pack_parameters(mask)
    mask.offsets[:] = mask.noise[:] = mask.G[..., structure.input_count] = False
    is_plant = pack_parameters(mask)[: sizes.shared_count]
    is_shared, is_local = is_used[: sizes.shared_count], is_used[-sizes.local_count :]
    if not is_plant.any():
        return np.imag(_perturb_system_matrix(predictor, np.zeros((1, sizes.shared_count))))
    positions = np.cumsum(np.r_[is_shared, is_local]) - 1
    jacobian = np.zeros((*residuals.shape, positions[-1] + 1))
    for output, own_indices in enumerate(indices):
        is_kept = np.r_[is_shared, is_local][own_indices]
        jacobian[:, output, positions[own_indices[is_kept]]] = (
            weights[output] * columns[:, output, is_kept]
        )

    def project_out(kept: np.ndarray, removed: np.ndarray) -> np.ndarray:
        removed = removed.reshape(kept.shape[0] * kept.shape[1], -1)
        removed = removed / (np.linalg.norm(removed, axis=0) + 1e-100)
        solution = np.linalg.lstsq(removed, kept.reshape(len(removed), -1), rank_tolerance)[0]
        return kept - (removed @ solution).reshape(kept.shape)

    starts = np.flatnonzero(pattern.is_start)
    records = np.split(jacobian, starts[1:])
    shared = np.concatenate([project_out(*np.split(x, [is_shared.sum()], axis=2)) for x in records])
    plant = project_out(shared[..., is_plant[is_shared]], shared[..., ~is_plant[is_shared]])
    norms = (
        np.linalg.norm(jacobian[..., : is_shared.sum()][..., is_plant[is_shared]], axis=(0, 1))
        + 1e-100
    )
    nuisance_count = structure.count_parameters(predictor.order, len(starts)) - is_plant.sum()
    steps = np.zeros((is_plant.sum(), sizes.shared_count))
    lengths = tuple(map(len, records))
    steps[:, is_plant] = (
        factor_sandwich_covariance(plant / norms, residuals * weights, lengths, nuisance_count)
        / norms
    )
    return np.imag(_perturb_system_matrix(predictor, steps)) / COMPLEX_STEP


def compute_relative_step_errors(
    fit: Fit, record_lengths: float = 4.0
) -> Float[np.ndarray, " outputs"]:
    """Return each output's largest standard error of a step response, over its largest response.

    The plant must be stable. The times are powers of two, up to `record_lengths` times the record.
    """
    predictor, order = fit.predictor, fit.order
    is_used = pack_parameters(predictor.find_used_parameters())[: len(fit.information_factor)]
    inverse = scipy.linalg.solve_triangular(
        fit.information_factor, np.eye(len(is_used)), check_finite=False
    )
    matrices = _perturb_system_matrix(predictor, (inverse[:, is_used] * is_used[:, None]).T)
    power, states = matrices[:, :order, :order], matrices[:, :order, order:]
    C, D = matrices[:, order:, :order], matrices[:, order:, order:]
    responses = [D]
    for _ in range(2 + int(np.log2(record_lengths * fit.sample_counts.max()))):
        responses.append(C @ states + D)
        states, power = states + power @ states, power @ power
    responses = np.array(responses)
    std_errors = np.linalg.norm(np.imag(responses) / COMPLEX_STEP, axis=1).max(axis=(0, 2))
    peaks = np.abs(np.real(responses[:, 0])).max(axis=(0, 2))
    return np.divide(std_errors, peaks, out=np.full(len(peaks), np.inf), where=peaks > 0)


def _perturb_system_matrix(
    predictor: Predictor, steps: Float[np.ndarray, "steps shared"]
) -> Complex[np.ndarray, "steps states_outputs states_inputs"]:
    """Return [A B; C D] after an imaginary step in the shared parameters, for each of `steps`."""
    sizes, vector = (
        Dimensions.from_parameters(predictor.parameters),
        pack_parameters(predictor.parameters),
    )
    matrices = []
    for step in np.pad(steps, ((0, 0), (0, sizes.size - sizes.shared_count))):
        parameters = sizes.unpack_vector(vector + 1j * COMPLEX_STEP * step)
        A, B, C, D, *_ = build_plant_matrices(predictor._replace(parameters=parameters))
        matrices.append(np.vstack([np.hstack([A, B[:, :-1]]), np.hstack([C, D[:, :-1]])]))
    return np.array(matrices)
