"""The measures. Each is a function `f(probe, **params)`, with its settings in conf/measures/."""

from robustgap.measures.audit_measures import attack_check, audit, audit_curve
from robustgap.measures.curvature import hessian_trace, weight_curvature_index
from robustgap.measures.dispersion import local_dispersion
from robustgap.measures.error_rates import clean_errors, errors, gap_autoattack
from robustgap.measures.flatness import average_flat, pacbayes_flat, pacbayes_mag_flat
from robustgap.measures.gradients import w_grad_norm, x_grad_norm
from robustgap.measures.margins import (
    adversarial_certainty,
    average_ce,
    boundary_thickness,
    inverse_margin,
    prob_margin,
)
from robustgap.measures.norms import (
    euclid_init_norm,
    log_prod_of_fro,
    log_prod_of_spec,
    num_params,
    path_norm,
)
from robustgap.measures.probe import Probe
from robustgap.measures.sharpness import (
    estimated_inv_sharpness,
    estimated_sharpness,
    worst_case_sharpness,
)
from robustgap.measures.smoothness import kl_divergence, local_lip
from robustgap.store.values import Value

__all__ = [
    "Probe",
    "Value",
    "adversarial_certainty",
    "attack_check",
    "audit",
    "audit_curve",
    "average_ce",
    "average_flat",
    "boundary_thickness",
    "clean_errors",
    "errors",
    "estimated_inv_sharpness",
    "estimated_sharpness",
    "euclid_init_norm",
    "gap_autoattack",
    "hessian_trace",
    "inverse_margin",
    "kl_divergence",
    "local_dispersion",
    "local_lip",
    "log_prod_of_fro",
    "log_prod_of_spec",
    "num_params",
    "pacbayes_flat",
    "pacbayes_mag_flat",
    "path_norm",
    "prob_margin",
    "w_grad_norm",
    "weight_curvature_index",
    "worst_case_sharpness",
    "x_grad_norm",
]
