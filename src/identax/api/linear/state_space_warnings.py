"""The conditions under which `fit_state_space` warns."""

import numpy as np

from identax.api.linear.state_space_fit import StateSpaceFit
from identax.common.status import Status
from identax.model_selection.options import Constraints
from identax.model_selection.selection import Selection
from identax.prediction_error.uncertainty import compute_relative_step_errors

_UNDETERMINED = (
    "the data do not determine the model, since the inputs hold too few frequencies, move "
    "together, or change only as the record starts; use richer inputs, drop a redundant one, "
    "or include earlier samples"
)


def format_stability_warning(
    spectral_radius: float,
    sample_count: int,
    max_undamped_decay: float = 0.25,
    max_integrator_growth: float = 2.0,
) -> str:
    """Return a warning if the slowest mode hardly decays in `sample_count` samples, or else "".

    A decay or a growth is the logarithm of the factor by which the mode changes over the record.
    """
    if spectral_radius <= np.exp(-max_undamped_decay / sample_count):
        return ""
    if spectral_radius <= np.exp(max_integrator_growth / sample_count):
        return (
            f"the data call for an integrator or an undamped mode: the model has a pole of "
            f"magnitude {spectral_radius:.6f}, and may be unstable. Pass stable=True to forbid that"
        )
    return (
        f"the data call for an unstable model, with a pole of magnitude {spectral_radius:.4g}. "
        "Pass stable=True to forbid that, or check that u is the cause and y the effect"
    )


def list_warnings(
    result: StateSpaceFit, selection: Selection, constraints: Constraints
) -> list[str]:
    messages = [result._stability_warning]
    if result.status == Status.UNDETERMINED:
        messages.append(_UNDETERMINED)
    elif not result.converged:
        messages.append(
            f"the fit ended with the status {Status(result.status).name}, short of the "
            "likelihood's maximum; try a lower order"
        )
    elif constraints.has_inputs and not result._stability_warning:
        messages.append(_format_gain_warning(result, selection))
    if result.feedback_detected and (
        constraints.noise == "output_error" or constraints.feedthrough
    ):
        keyword = "feedthrough=True" if constraints.feedthrough else 'noise="output_error"'
        messages.append(
            f"the outputs feed back into the inputs, which biases a fit with {keyword}; omit it"
        )
    if result.baselines.any():
        messages.append(
            "the experiments have different baselines, and the model's offset is their mean; "
            "fit.baselines holds what each adds to it"
        )
    return [message for message in messages if message]


def _format_gain_warning(
    result: StateSpaceFit, selection: Selection, max_relative_error: float = 0.03
) -> str:
    """Return a warning if a step response may well be wrong by a tenth of its peak, or else ""."""
    choice = selection.choice
    errors = compute_relative_step_errors(choice.fit if choice.replacement else selection.fit)
    if errors.max() <= max_relative_error:
        return ""
    label = result.model._format_signal_labels()[1][errors.argmax()]
    size = f"{errors.max():.0%} of" if errors.max() < 1 else "larger than"
    return (
        f"the data do not determine the gain to {label}: the standard error of its step "
        f"response is {size} the response. See fit.plot_step(); test for longer, or with larger "
        "input changes"
    )
