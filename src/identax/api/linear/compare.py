"""`compare`: the error of a model's simulation, or of a fit's prediction, on records."""

from identax.api.entry_point import entry_point
from identax.api.linear.comparison import (
    Comparison,
    read_model_signals,
    score_outputs,
    simulate_signals,
)
from identax.api.linear.model import LinearModel, require_linear_model
from identax.api.linear.state_space_fit import StateSpaceFit
from identax.common.types import TableInput


@entry_point
def compare(
    model: LinearModel | StateSpaceFit,
    u: TableInput | None,
    y: TableInput,
    *,
    horizon: int | None = None,
) -> Comparison:
    """Return how well the model simulates `y` from `u`, from each record's best initial state.

    The simulation is a projection, so an unstable model does not overflow. `u` and `y` are as in
    `fit_state_space`, and `u` is None for a model without inputs. A model that has names finds a
    frame's columns by them. Missing inputs are estimated from the observed inputs, never from `y`.

    Args:
        model: A model, or a result of `fit_state_space`.
        u: The inputs.
        y: The outputs.
        horizon: With a fit, scores `fit.predict(u, y, horizon)` instead of the simulation.

    Example:
        >>> model, u = ix.LinearModel(0.5, 1, 1), [1, 0, 0, 2, 0]
        >>> round(float(ix.compare(model, u, model.simulate(u, initial_state=[3])).fit), 6)
        100.0
    """
    plant = model.model if isinstance(model, StateSpaceFit) else model
    require_linear_model(plant, "model")
    signals = read_model_signals(plant, u, y)
    if horizon is None:
        return score_outputs(plant, signals, *simulate_signals(plant, signals))
    if not isinstance(model, StateSpaceFit):
        raise TypeError(
            f"horizon={horizon!r} needs a model of the noise; pass the result of fit_state_space "
            "instead of its model"
        )
    predicted = model._predict_signals(signals, horizon)
    return score_outputs(plant, signals, predicted, predicted, label=f"predicted {horizon} ahead")
