"""The members' weights, from summed losses on rows that no member had trained on.

The candidates are each member alone and the mean of each pair. Their posterior probabilities fall
exponentially with their discounted losses, and the weights are the posterior mean.
"""

import numpy as np
import torch

from seasonfl.training.ensemble_model import TRAINED_MEMBERS, EnsembleModel

_DISCOUNT = 0.95
_SHARPNESS = 1.6
"""Times the root of the row count, the log-odds against a candidate with twice the best loss."""
_SHARED_EVIDENCE = 0.05
"""The weight of all regimes' rows in each regime's evidence."""
_PRIORS = {
    "linear-shrunk": 0.3,
    "linear-latest": 0.3,
    "random-features": 3,
    "trees": 3,
    "network": 1.5,
}
_CONSTANT_PRIOR = 0.25
_NAIVE_PRIOR = 2.0
_AUTOREGRESSION_PRIOR = 4.0
"""The prior odds of these members against `linear`."""
_UNTRAINED_MARGIN_ROWS = 50
_SHIFT_LOSS = 20.0
_SHIFT_LOSS_PER_ROW = 0.7
_MIN_PROBABILITY = 1e-3
_MAX_COMMON_ERROR = 10.0
_CHUNK_ROWS = 4096


def create_candidates(member_count: int) -> np.ndarray:
    """Return the candidates' weights, by candidate and member."""
    return np.eye(member_count)[np.array(np.triu_indices(member_count))].mean(0)


def sum_losses(
    model: EnsembleModel,
    x: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    clients: np.ndarray,
    client_count: int,
) -> np.ndarray:
    """Return by client and regime the summed loss of each candidate, and then the row count.

    `clients` has the index of each row's client.
    """
    regime_count, member_count = model.member_weights.shape
    candidates = create_candidates(member_count)
    sums = np.zeros((client_count, regime_count, len(candidates) + 1))
    for start in range(0, len(x), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        inputs = torch.from_numpy(x[chunk])
        outputs = model.predict_members(inputs).double().numpy()
        if outputs.shape[2] > 1:
            probabilities = np.exp(outputs[np.arange(len(outputs)), :, targets[chunk]])
            losses = -np.log(probabilities @ candidates.T + _MIN_PROBABILITY)
            losses += np.log1p(_MIN_PROBABILITY)
        else:
            # An outlier's error is common to all candidates, and would hide their differences.
            lower = outputs.min(1) - _MAX_COMMON_ERROR
            upper = outputs.max(1) + _MAX_COMMON_ERROR
            errors = outputs[:, :, 0] - targets[chunk, None].clip(lower, upper)
            losses = weights[chunk, None] * np.abs(errors @ candidates.T)
        indices = clients[chunk], model.find_regimes(inputs).numpy()
        np.add.at(sums, indices, np.column_stack([losses, np.ones(len(losses))]))
    return sums


def impute_untrained_losses(sums: np.ndarray, member_count: int) -> np.ndarray:
    """Return the `sums` of a forecast's first period, with an estimate for the trained members.

    Before training they predict persistence, which says little about their later errors. They are
    credited with the losses of the best naive forecast, plus a margin that falls with the rows.
    """
    first, second = np.triu_indices(member_count)
    trained_count = len(TRAINED_MEMBERS)
    losses = np.zeros((len(sums), member_count, member_count))
    losses[:, first, second] = losses[:, second, first] = sums[:, :-1]
    margin = 1 + _UNTRAINED_MARGIN_ROWS / max(sums[:, -1].sum(), 1)
    imputed = sums.copy()
    for regime, pair_losses in enumerate(losses):
        substitutes = np.arange(member_count)
        substitutes[:trained_count] = (
            trained_count + pair_losses.diagonal()[trained_count:].argmin()
        )
        estimates = margin * pair_losses[substitutes[first], substitutes[second]]
        imputed[regime, :-1] = np.where(
            first < trained_count, np.minimum(estimates, sums[regime, :-1]), sums[regime, :-1]
        )
    return imputed


def add_period(evidence: np.ndarray, sums: np.ndarray, loss_unit: float, stage: int) -> np.ndarray:
    """Return the discounted `evidence` plus the `sums` of `stage`, with losses in `loss_unit`."""
    # Early losses fade faster, since the members then had a smaller part of their present rows.
    discount = _DISCOUNT * (stage + 1) / (stage + 2)
    return discount * evidence + np.column_stack([loss_unit * sums[:, :-1], sums[:, -1]])


def is_concept_shift(sums: np.ndarray, weights: np.ndarray) -> bool:
    """Return whether a classifier's members, under `weights`, lost clearly to the constant."""
    first, second = np.triu_indices(len(weights))
    losses = sums[:-1][first == second]
    return weights @ losses - losses[0] > _SHIFT_LOSS + _SHIFT_LOSS_PER_ROW * sums[-1]


def fit_weights(
    evidence: np.ndarray, member_count: int, prior_factors: dict[str, float]
) -> np.ndarray:
    """Return the weights by regime and member. `prior_factors` scales some members' priors."""
    prior = np.ones(member_count)
    if member_count > len(TRAINED_MEMBERS):
        prior[0] = _AUTOREGRESSION_PRIOR
        prior[len(TRAINED_MEMBERS) :] = _NAIVE_PRIOR
    else:
        prior[0] = _CONSTANT_PRIOR
    for name, factor in [*_PRIORS.items(), *prior_factors.items()]:
        prior[TRAINED_MEMBERS.index(name)] *= factor
    first, second = np.triu_indices(member_count)
    candidate_prior = prior[first] * prior[second] * np.where(first == second, 1, 2)
    is_possible = candidate_prior > 0
    evidence = evidence + _SHARED_EVIDENCE * evidence.sum(0)
    losses = evidence[:, :-1][:, is_possible]
    best = losses.min(1, keepdims=True)
    # The floor keeps the ratio finite if a candidate is exact.
    excess = (losses - best) / np.maximum(best, 1e-9 * losses.max(1, keepdims=True) + 1e-300)
    likelihood = np.exp(-_SHARPNESS * np.sqrt(evidence[:, -1:]) * excess)
    weights = (candidate_prior[is_possible] * likelihood) @ create_candidates(member_count)[
        is_possible
    ]
    return weights / weights.sum(1, keepdims=True)
