"""`bootstrap`: a fit repeated on data that its own residuals make."""

import jax
import numpy as np

from identax._jax.tracing import is_traced
from identax.api.entry_point import entry_point
from identax.api.fitting.parameter_fit import ParameterFit
from identax.api.fitting.resampling import count_result_bytes, create_parameter_resampler
from identax.api.linear.linear_fit import LinearFit
from identax.api.linear.resampling import (
    count_residual_degrees_of_freedom,
    create_linear_resampler,
    resample_state_space_fit,
)
from identax.api.linear.state_space_fit import StateSpaceFit
from identax.api.sweep import sweep
from identax.common.types import KeyInput
from identax.common.validation import derive_seed, validate_integer

# Every draw is stored as a whole fit, with its data, in host memory.
MAX_DRAWS, MAX_RESULT_BYTES = 1_000_000, 16 * 2**30


@entry_point
def bootstrap(
    fit: LinearFit | StateSpaceFit | ParameterFit, draws: int = 1000, *, key: KeyInput = None
) -> LinearFit | StateSpaceFit | ParameterFit:
    """Return a fit repeated on many resampled data sets, as a `sweep`. Each starts from `fit`.

    Args:
        fit: From `ident`, `fit_state_space`, `fit_rates` or `fit_ode`.
        draws: The number of data sets: at most a million, whose fits take at most 16 GiB.
        key: A JAX key or a seed.

    Example:
        >>> t, amounts = [1, 2, 4, 8, 16], {"A": [74.6, 54.1, 30.9, 8.8, 1.0]}
        >>> fits = ix.bootstrap(ix.fit_rates(t, amounts, "A -> sink : k", x0={"A": 100}), 200)
        >>> np.quantile(fits["k"], [0.025, 0.975]).round(2).tolist()
        [0.29, 0.31]
    """
    if not isinstance(fit, LinearFit | StateSpaceFit | ParameterFit):
        raise TypeError(
            "fit must come from ident, fit_state_space, fit_rates or fit_ode, but is a "
            f"{type(fit).__name__}"
        )
    fit._require_unbatched()
    if is_traced(fit):
        raise TypeError("bootstrap looks at the residuals, so it cannot be traced")
    draws = validate_integer(draws, "draws", minimum=1, maximum=MAX_DRAWS)
    _require_result_size(fit, draws)
    if isinstance(fit, StateSpaceFit):
        return resample_state_space_fit(fit, draws, derive_seed(key))
    if isinstance(fit, LinearFit):
        _require_freedom(count_residual_degrees_of_freedom(fit))
        replicate = create_linear_resampler(fit)
    else:
        replicate = create_parameter_resampler(fit)
    return sweep(replicate, np.random.default_rng(derive_seed(key)).integers(2**62, size=draws))


def _require_result_size(fit: LinearFit | StateSpaceFit | ParameterFit, draws: int) -> None:
    """Raise if `draws` copies of a fit's arrays exceed MAX_RESULT_BYTES."""
    if isinstance(fit, ParameterFit):
        bytes_per_draw = count_result_bytes(fit)
    else:
        copied = fit if isinstance(fit, LinearFit) else (fit._estimate, fit._predictor)
        bytes_per_draw = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(copied))
    if draws * bytes_per_draw > MAX_RESULT_BYTES:
        raise ValueError(
            f"draws={draws:,} would take {draws * bytes_per_draw / 2**30:,.1f} GiB, but the limit "
            f"is {MAX_RESULT_BYTES // 2**30} GiB; draws must be at most "
            f"{MAX_RESULT_BYTES // bytes_per_draw:,} for this fit"
        )


def _require_freedom(freedom: int) -> None:
    if freedom <= 0:
        raise ValueError("the fit has as many parameters as data, so its residuals show no noise")
