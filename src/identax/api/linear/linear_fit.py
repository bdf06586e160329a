"""The result of `ident`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from identax._jax.tracing import get_array_namespace, is_traced
from identax.api.linear.kernel_solvers import (
    DEFAULT_MAX_STEPS,
    run_kernel_search,
    run_smoother,
    validate_and_pack_records,
)
from identax.api.linear.model import LinearModel, create_kernel_model
from identax.api.result import StatusResult
from identax.common.summary import format_numbers
from identax.common.types import NumericArray
from identax.data.formats import DataFormat
from identax.data.input_prior import InputPrior
from identax.data.records import Samples
from identax.lti.realization import compute_observer_state
from identax.slra.problem import PackedRecords, find_leading_samples
from identax.slra.search import KernelSearch

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LinearFit(StatusResult):
    """A linear model fitted to records, and how well it fits them.

    Attributes:
        model: The model.
        misfit: The weighted 2-norm from the data to `trajectory`. With missing samples of an
            exact input, it includes a penalty for their distance from their neighbors.
        steps: The number of trial steps from the best start.
    """

    model: LinearModel
    misfit: Float[Array, ""]
    steps: Array
    _values: Samples
    _trajectory: Samples
    _weights: Samples
    _input_prior: InputPrior | None
    _past: Samples | None
    _data_format: DataFormat = eqx.field(static=True)

    @property
    def trajectory(self) -> Any:
        """The model's closest trajectory to the data, in their format, with gaps imputed."""
        return self._data_format.restore(self._trajectory.copy())

    @property
    def undetermined(self) -> Any:
        """A mask, in the data's format, of the imputed values that are unreliable.

        The data do not determine them, as inside a long gap in the inputs, or their standard error
        exceeds the standard deviation of their channel.
        """
        return self._data_format.restore(self._compute_undetermined_mask())

    @property
    def initial_state(self) -> Float[Array, "*records order"]:
        """The state of `model` at the first sample of the trajectory; a row for each record."""
        model = self.model
        model._require_causal_partition()
        leading_samples = find_leading_samples(self._data_format.lengths, model.lag)
        w = self._trajectory[..., leading_samples, :]
        if model.offset is not None:
            w = w - model.offset[..., None, None, :]
        states = compute_observer_state(model.kernel, w, model.lags, model.outputs)
        return states[..., 0, :] if self._data_format.container == "one" else states

    def plot(self) -> Figure:
        """Draw each variable's data beside the fitted trajectory."""
        from identax.plotting.series import plot_records

        self._require_unbatched()
        names = self.model._format_labels(tuple(range(self.model.variables)))
        trajectory = np.where(self._compute_undetermined_mask(), np.nan, self._trajectory)
        lengths = self._data_format.lengths
        return plot_records(
            self._values, trajectory, lengths, names, self.model.dt, ("data", "model")
        )

    def _refit_perturbed(self, perturbation: Samples) -> LinearFit:
        """Repeat this fit on its data plus `perturbation`, starting from its own model.

        The fit must be concrete. `perturbation` must be finite, and may be traced.
        """
        model, packed = self.model, self._pack_records()
        search = KernelSearch(model.inputs, affine=model.offset is not None)
        problem = packed.perturb_values(perturbation)
        solution = run_kernel_search(search, problem, model, DEFAULT_MAX_STEPS)
        kernel, offset = solution.model.kernel, solution.model.offset
        return dataclasses.replace(
            self,
            _status=solution.status,
            model=create_kernel_model(
                kernel, offset, model.dt, model.lags, model.inputs, model.names
            ),
            misfit=solution.misfit,
            steps=solution.steps,
            _values=self._values + perturbation,
            _input_prior=self._input_prior and self._input_prior.shift_mean(perturbation),
            _trajectory=packed.unpack(solution.trajectory),
        )

    def _pack_records(self) -> PackedRecords:
        return validate_and_pack_records(
            self._values, self._data_format, self.model.lags, self._weights, self._past
        ).attach_prior(self._input_prior)

    def _compute_residuals(self) -> np.ndarray:
        """Return the data minus the trajectory, with its prior mean as a missing input's value."""
        trajectory = np.asarray(self._trajectory)
        residuals = np.nan_to_num(np.asarray(self._values) - trajectory)
        residuals = np.where(np.isinf(self._weights), 0, residuals)
        if self._input_prior is None:
            return residuals
        prior_mean, precision = map(np.asarray, self._input_prior)
        return np.where(precision > 0, prior_mean - trajectory, residuals)

    def _compute_undetermined_mask(self) -> NumericArray:
        if self.misfit.ndim:
            return eqx.filter_vmap(LinearFit._compute_undetermined_mask)(self)
        missing_mask = get_array_namespace(self._values).isnan(self._values)
        if not is_traced(missing_mask) and not missing_mask.any():
            return missing_mask
        packed = self._pack_records()
        result = run_smoother(self.model, packed.problem, find_undetermined=True)
        return packed.unpack(result.undetermined_mask)

    def _list_names(self) -> tuple[object, ...]:
        return self.model._list_names()

    def _get_columns(self) -> dict[str, NumericArray]:
        return {"misfit": self.misfit, "steps": self.steps} | self.model._get_columns()

    def _format_rows(self) -> dict[str, str]:
        record_count, missing_count = len(self._data_format.lengths), np.isnan(self._values).sum()
        data = f"{len(self._values)} samples"
        if record_count > 1:
            data += f" in {record_count} records"
        if missing_count:
            undetermined_count = self._compute_undetermined_mask().sum()
            data += f", {missing_count} values missing, {undetermined_count} of them undetermined"
        lines = {"misfit": format_numbers(self.misfit), "steps": str(self.steps), "data": data}
        return self._format_status() | lines | self.model._format_rows()
