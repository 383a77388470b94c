"""The bins that the pooled boosting baseline gives to weighted rows."""

import numpy as np

from seasonfl.runner.baselines.boosting import _find_bin_edges


def test_bins_hold_equal_weight_and_spare_columns_with_few_values():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=50_000), rng.integers(255, size=50_000)])
    x[::10, 0] = np.nan
    weights = np.where(x[:, 0] > 0, 3.0, 1.0)
    edges = _find_bin_edges(x, weights)
    assert list(edges) == [0]
    is_known = ~np.isnan(x[:, 0])
    totals = np.bincount(edges[0].searchsorted(x[is_known, 0]), weights[is_known])
    assert len(totals) == 255
    np.testing.assert_allclose(totals, totals.mean(), atol=3)
