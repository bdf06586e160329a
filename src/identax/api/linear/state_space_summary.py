"""The printed summary of a `StateSpaceFit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from identax.common.summary import format_numbers

if TYPE_CHECKING:
    from identax.api.linear.state_space_fit import StateSpaceFit


def format_summary_rows(fit: StateSpaceFit) -> dict[str, str]:
    structure, lines = fit._predictor.structure, fit._format_status()
    lines["fit" if fit.delays else "one-step fit"] = fit.comparison._format_fits()
    lines |= fit.undelayed._format_rows()
    if any(structure.delays):
        delay_state_count = fit.order - fit.undelayed.order
        lines["order"] = f"{fit.order}, of which {delay_state_count} for dead time"
        lines["delays"] = f"{format_numbers(fit.delays)} samples"
    if any(fit.output_delays):
        lines["output delays"] = f"{format_numbers(fit.output_delays)} samples"
    if fit.delays and not fit._stability_warning:
        lines["dc gain"] = format_numbers(fit.undelayed.dc_gain, 4)
    lines["noise"] = "innovations form" if structure.has_gain else "white, on the outputs"
    if structure.noise_size:
        lines["noise"] = f"ARMA{structure.noise_orders} disturbance"
    lines["initial state"] = "steady" if structure.start.is_steady else "estimated"
    for name, values in ("baselines", fit.baselines), ("drift", fit.drift):
        if values.any():
            lines[name] = format_numbers(values, 4)
    if fit._outlier_mask.any():
        input_outliers = fit._outlier_mask[:, : len(fit.delays)].sum()
        details = f", {input_outliers} of them in the inputs" if input_outliers else ""
        lines["outliers"] = f"{fit._outlier_mask.sum()} left out{details}"
    if fit.feedback_detected:
        lines["feedback"] = "detected"
    return lines | {"stable": fit._stability_warning or "yes"}
