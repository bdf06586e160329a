"""Identification of dynamical systems on JAX."""

from identax.api.bootstrap import bootstrap
from identax.api.design.design import design_experiment
from identax.api.design.information import Experiment, fisher_information
from identax.api.fitting.ode import fit_ode
from identax.api.fitting.parameter_fit import ParameterFit
from identax.api.fitting.rates import fit_rates
from identax.api.linear.compare import compare
from identax.api.linear.comparison import Comparison
from identax.api.linear.correlations import Correlations
from identax.api.linear.identification import ident
from identax.api.linear.linear_fit import LinearFit
from identax.api.linear.misfit_curve import MisfitCurve, misfit_curve
from identax.api.linear.model import LinearModel
from identax.api.linear.reduction import Reduction, reduce
from identax.api.linear.smoothing import misfit, smooth
from identax.api.linear.state_space import fit_state_space
from identax.api.linear.state_space_fit import StateSpaceFit
from identax.api.ode.simulation import Sensitivities, Trajectory, sensitivities, simulate
from identax.api.structure.minimal_outputs import minimal_outputs
from identax.api.structure.properties import accessibility, identifiability, observability
from identax.api.structure.report import StructuralReport
from identax.api.structure.sensitivity_matrix import sensitivity_matrix
from identax.api.sweep import sweep
from identax.api.tadi_cai import MatrixRecovery, tadi_cai
from identax.common.status import FitWarning, Status
from identax.inference.delta_method import Band
from identax.ode.events import Event
from identax.ode.model import ODEModel

__all__ = [
    "Band",
    "Comparison",
    "Correlations",
    "Event",
    "Experiment",
    "FitWarning",
    "LinearFit",
    "LinearModel",
    "MatrixRecovery",
    "MisfitCurve",
    "ODEModel",
    "ParameterFit",
    "Reduction",
    "Sensitivities",
    "StateSpaceFit",
    "Status",
    "StructuralReport",
    "Trajectory",
    "accessibility",
    "bootstrap",
    "compare",
    "design_experiment",
    "fisher_information",
    "fit_ode",
    "fit_rates",
    "fit_state_space",
    "ident",
    "identifiability",
    "minimal_outputs",
    "misfit",
    "misfit_curve",
    "observability",
    "reduce",
    "sensitivities",
    "sensitivity_matrix",
    "simulate",
    "smooth",
    "sweep",
    "tadi_cai",
]
