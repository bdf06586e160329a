"""Measured records with a model's trajectories."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from identax.common.types import NumericArray
from identax.plotting.panels import add_legend, create_panels


def plot_records(
    measured: NumericArray,
    fitted: NumericArray,
    lengths: tuple[int, ...],
    names: Sequence[str],
    dt: float,
    labels: tuple[str, str],
    outlier_mask: np.ndarray | None = None,
) -> Figure:
    """Draw the concatenated records, with a panel for each column. Missing samples are shaded.

    Outliers, which are NaN in `measured`, are marked at the top of their panel.
    """
    outlier_mask = np.zeros(measured.shape, bool) if outlier_mask is None else outlier_mask
    boundaries = np.cumsum(lengths)[:-1]
    missing_mask, outlier_mask = (
        np.insert(mask, boundaries, False, axis=0)
        for mask in (np.isnan(measured) & ~outlier_mask, outlier_mask)
    )
    # A NaN after each record breaks the line there.
    time, measured, fitted = (
        np.insert(np.asarray(series, float), boundaries, np.nan, axis=0)
        for series in (dt * np.arange(sum(lengths)), measured, fitted)
    )
    x_label = "sample" if dt == 1 else "time"
    if len(lengths) > 1:
        x_label += ", records end to end"
    figure, legend = create_panels(names, x_label), {}
    for column, axes in enumerate(figure.axes):
        (legend[labels[0]],) = axes.plot(time, measured[:, column], ".", color="0.55", markersize=3)
        (legend[labels[1]],) = axes.plot(time, fitted[:, column], color="C0", linewidth=1)
        if missing_mask[:, column].any():
            legend["gap"] = _shade_samples(axes, time, dt, missing_mask[:, column])
        if len(times := time[outlier_mask[:, column]]):
            heights, transform = np.full(len(times), 0.96), axes.get_xaxis_transform()
            (legend["outlier"],) = axes.plot(times, heights, "x", color="C3", transform=transform)
    add_legend(figure, list(legend.values()), list(legend))
    return figure


def _shade_samples(axes: Axes, time: np.ndarray, dt: float, mask: np.ndarray) -> Artist:
    edges = np.nan_to_num(time)[:, None] + [-dt / 2, dt / 2]
    return axes.fill_between(
        edges.ravel(),
        0,
        1,
        where=np.repeat(mask, 2).tolist(),
        transform=axes.get_xaxis_transform(),
        color="C1",
        alpha=0.25,
        linewidth=0,
    )
