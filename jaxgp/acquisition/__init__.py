"""Bayesian optimisation: an ask-and-tell loop, and the scores and maximiser that it is made of.

All seek the minimum of the modelled function, unless given `minimize=False`.
"""

from jaxgp.acquisition.batch import (
    batch_log_expected_improvement,
    batch_log_noisy_expected_improvement,
)
from jaxgp.acquisition.maximiser import maximize
from jaxgp.acquisition.scores import (
    Score,
    confidence_bound,
    log_expected_improvement,
    log_improvement,
    thompson,
)
from jaxgp.acquisition.search import Search
from jaxgp.acquisition.step import Proposal, propose

__all__ = [
    "Proposal",
    "Score",
    "Search",
    "batch_log_expected_improvement",
    "batch_log_noisy_expected_improvement",
    "confidence_bound",
    "log_expected_improvement",
    "log_improvement",
    "maximize",
    "propose",
    "thompson",
]
