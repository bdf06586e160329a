"""Starting points for a model with one more state, or with another disturbance."""

from collections.abc import Sequence

import numpy as np
import scipy

from identax.lti.arma import convert_to_polynomial, convert_to_reflections
from identax.lti.modal import Mode
from identax.prediction_error.estimator import Estimator
from identax.prediction_error.fit import Fit
from identax.prediction_error.likelihood import MIN_VARIANCE
from identax.prediction_error.parameters import MAX_NOISE_ORDER, Dimensions, Predictor


def build_start_from_modes(
    template: Predictor, modes: Sequence[Mode], section_count: int
) -> Predictor:
    """Return `template` with the poles and C of `modes`. Unstable poles are reflected."""
    sizes = Dimensions.from_parameters(template.parameters)
    stable_modes = []
    for A, _, C in modes:
        square_magnitude = max(abs(np.linalg.det(A)) ** (2 / len(A)), 1)
        B = np.zeros((len(A), sizes.regressor_count + sizes.record_count))
        stable_modes.append(Mode(A / square_magnitude, B, C))
    return template.replace_modes(stable_modes, section_count)


def add_real_mode(fit: Fit, section_count: int, pole_count: int = 16) -> Predictor:
    """Return the model with the real mode that would lower its deviance most, at zero gain.

    For each pole of a grid, that is the score of the regression of the innovations on the filtered
    and whitened regressors, which is evaluated in the frequency domain.
    """
    predictor, records = fit.predictor, fit.alignment.records
    sizes, modes = Dimensions.from_parameters(predictor.parameters), predictor.list_modes()
    sample_count = int(fit.sample_counts.max())
    time_constants = np.geomspace(0.7, max(sample_count / 3, 1), pole_count)
    poles = np.r_[np.exp(-1 / time_constants), 0, -0.5, -0.85]

    size = scipy.fft.next_fast_len(len(records.outputs), real=True)
    is_used = np.any(records.pattern.is_observed, axis=1)[:, None]
    regressors = np.asarray(records.regressors)
    regressors = (regressors - regressors[is_used[:, 0]].mean(axis=0)) * is_used
    regressor_spectra = np.fft.rfft(regressors, size, axis=0)
    a, c = (
        np.fft.rfft(
            np.vstack([np.ones(sizes.output_count), convert_to_polynomial(x, np)]), size, axis=0
        )
        for x in predictor.parameters.noise
    )
    deviations = np.sqrt(fit.variances)
    whitening = a / (c + 1e-12)
    error_spectra = np.fft.rfft(fit.innovations / deviations, size, axis=0)
    responses = 1 / (np.exp(2j * np.pi * np.fft.rfftfreq(size)) - poles[:, None])

    whitened = (whitening[:, :, None] * regressor_spectra[:, None]).reshape(len(a), -1)
    errors = np.repeat(error_spectra, sizes.regressor_count, axis=1)
    correlations = (responses @ (whitened * errors.conj())).real
    norms = np.sqrt(np.abs(responses) ** 2 @ np.abs(whitened) ** 2) + 1e-100
    scores = (correlations / norms).reshape(len(poles), sizes.output_count, -1)
    left_vectors, singular_values, _ = np.linalg.svd(scores, full_matrices=False)
    best = singular_values[:, 0].argmax()
    gains = np.linalg.norm(norms[best].reshape(sizes.output_count, -1), axis=1)
    direction = left_vectors[best, :, 0] * deviations / gains

    B = np.zeros((1, sizes.regressor_count + sizes.record_count))
    mode = Mode(poles[best, None, None], B, direction[:, None])
    return predictor.replace_modes([*modes, mode], section_count)


def add_resonant_mode(
    fit: Fit, section_count: int, min_explained_fraction: float = 0.1
) -> Predictor | None:
    """Return a white-noise fit with a resonance at the band in which the inputs explain the most.

    The result is None unless they explain `min_explained_fraction` of the errors there.
    """
    predictor, records = fit.predictor, fit.alignment.records
    sizes, size = Dimensions.from_parameters(predictor.parameters), len(records.outputs)
    if not sizes.input_count or predictor.structure.has_gain:
        return None
    inputs = np.asarray(records.regressors)[:, : sizes.input_count]
    is_used = np.any(records.pattern.is_observed, axis=1)[:, None]
    input_spectra = np.fft.rfft((inputs - inputs[is_used[:, 0]].mean(axis=0)) * is_used, axis=0)
    error_spectra = np.fft.rfft(fit.innovations / np.sqrt(fit.variances), axis=0)
    cross_spectra = error_spectra[:, :, None] * input_spectra[:, None].conj()
    cross_sums = np.cumsum(cross_spectra, axis=0)
    power_sums = np.cumsum(np.abs(input_spectra[:, None]) ** 2, axis=0)

    best_score, best_mode = min_explained_fraction * np.sum(np.abs(error_spectra) ** 2), None
    for width in 4 ** np.arange(1, int(np.log(size) / np.log(4)) - 1):
        powers = power_sums[width:] - power_sums[:-width] + size * MIN_VARIANCE
        responses = (cross_sums[width:] - cross_sums[:-width]) / np.sqrt(powers)
        scores = np.sum(np.abs(responses) ** 2, axis=(1, 2))
        first = scores.argmax()
        # Within a few bins of zero, the peak is that of a slow real mode.
        if scores[first] > best_score and first > width:
            pole = np.exp(np.pi * (2j * first + 1j * (width + 1) - width / 2) / size)
            shape = np.linalg.svd(responses[first])[0][:, 0] * np.sqrt(fit.variances)
            A = np.array([[pole.real, pole.imag], [-pole.imag, pole.real]])
            B = np.zeros((2, sizes.regressor_count + sizes.record_count))
            C = np.column_stack([np.real(shape), np.imag(shape)])
            best_score, best_mode = scores[first], Mode(A, B, C)
    if best_mode is None:
        return None
    return predictor.replace_modes([*predictor.list_modes(), best_mode], section_count)


def propose_disturbance(
    fit: Fit, estimator: Estimator, zeros: Sequence[float] = (0, -0.6, 0.5, 0.8, 0.93, 0.98)
) -> tuple[Predictor, float]:
    """Return the model with the best disturbance for its residuals, and its expected criterion.

    For each of the `zeros` of a first-order moving average, the autoregressions are linear.
    """
    predictor, disturbances = fit.predictor, fit.disturbances
    counts, output_count = fit.sample_counts, disturbances.shape[1]
    # Closing up the gaps overestimates the rates of decay, which the fit corrects.
    series = np.take_along_axis(disturbances, np.isnan(disturbances).argsort(0, kind="stable"), 0)[
        : counts.max()
    ]
    is_valid = ~np.isnan(series.T)
    means = np.nansum(series, axis=0) / counts
    series = np.nan_to_num(series - means).T

    # Each series is extended backward by its first value.
    extended = np.hstack([series[:, :1].repeat(MAX_NOISE_ORDER, axis=1), series])
    first = extended[:, :1]
    filtered = np.array(
        [
            scipy.signal.lfilter([1], [1, -zero], extended - first) + first / (1 - zero)
            for zero in zeros
        ]
    )
    windows = (
        np.lib.stride_tricks.sliding_window_view(filtered, series.shape[1], axis=2)
        * is_valid[:, None]
    )
    gram = windows @ windows.mT / counts[:, None, None]
    gram += MIN_VARIANCE * (1 + gram[..., :1, :1]) * np.eye(MAX_NOISE_ORDER + 1) * 10
    # Row k of the inverse factor is the error filter of the autoregression of order k.
    permutation = np.r_[MAX_NOISE_ORDER - 1 : -1 : -1, MAX_NOISE_ORDER]
    factor = np.linalg.cholesky(gram[..., permutation, :][..., permutation])
    variances = np.cumsum(factor[..., -1, ::-1] ** 2, axis=-1)[..., ::-1]

    def evaluate_size(size: int) -> tuple[float, int, np.ndarray]:
        resized = predictor.replace_structure(noise_size=size)
        ar_order, ma_order = resized.structure.noise_orders
        candidates = variances[: None if ma_order else 1, :, ar_order]
        penalty = estimator.compute_penalty(resized)
        return counts @ np.log(candidates.min(axis=0)) + penalty, size, candidates.argmin(axis=0)

    criterion, size, zero_indices = min(map(evaluate_size, (0, 1, 2, 3, 5)), key=lambda x: x[0])
    ar_order, factor = (size + 1) // 2, factor[zero_indices, np.arange(output_count)]
    coefficients = np.zeros((MAX_NOISE_ORDER, output_count))
    coefficients[:ar_order] = -np.linalg.solve(
        factor[:, :ar_order, :ar_order].mT, factor[:, -1, :ar_order, None]
    )[..., 0].T
    noise = np.zeros_like(predictor.parameters.noise)
    noise[0], noise[1, 0] = (
        convert_to_reflections(coefficients, 1 - 1e-6),
        np.take(zeros, zero_indices),
    )

    initial_values = np.nan_to_num(
        disturbances[np.asarray(fit.alignment.records.pattern.is_start)] - means
    )
    tail_sums = np.cumsum(convert_to_polynomial(noise[0], np)[::-1], axis=0)[::-1]
    parameters = predictor.parameters._replace(
        offsets=predictor.parameters.offsets + means,
        noise=noise,
        noise_states=-tail_sums * initial_values[:, None],
    )
    return predictor.replace_structure(noise_size=size)._replace(parameters=parameters), criterion
