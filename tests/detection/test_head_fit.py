"""The refit of the proposal network's last layer."""

import numpy as np
import pytest

from edgefsl.detection.grid import build_targets
from edgefsl.detection.head_fit import NetworkOutput, compute_sigmoid, fit_logistic, select_cells


@pytest.mark.parametrize("offset_scale", [0, 8])  # with 8, many initial predictions are confident and wrong
@pytest.mark.parametrize("seed", range(3))
def test_the_logistic_fit_reaches_a_zero_gradient(seed, offset_scale):
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((500, 20), np.float32)
    targets = (features[:, 0] + rng.normal(0, 0.5, 500) > 1).astype(np.float32)
    offsets, weights = -offset_scale * features[:, 0], rng.uniform(0.1, 3, 500).astype(np.float32)

    def compute_gradient_norm(coefficients):
        errors = compute_sigmoid(offsets + features @ coefficients) - targets
        return np.linalg.norm(features.T @ (weights * errors) + coefficients)

    coefficients = fit_logistic(features, offsets, targets, weights, 1.0)
    assert compute_gradient_norm(coefficients) < 0.01 * compute_gradient_norm(np.zeros(20))


def test_a_residual_acts_on_a_frame_as_it_does_on_the_features_that_it_was_fitted_to():
    rng = np.random.default_rng(0)
    feature_maps = [rng.standard_normal((12 // step, 20 // step, 3), np.float32) for step in (1, 2, 4)]
    output = NetworkOutput(rng.standard_normal((12, 20, 5), np.float32), feature_maps)
    residual = rng.standard_normal((10, 5), np.float32)
    expected = output.predictions.reshape(-1, 5) + output.gather_features(np.arange(240)) @ residual
    assert output.apply_residual(residual).reshape(-1, 5) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("is_complete", [True, False])
def test_only_a_complete_scene_has_background_cells_and_their_weights_sum_to_their_count(is_complete):
    rng, targets = np.random.default_rng(0), build_targets(np.array([[40.0, 40, 60, 60]]), (40, 40))
    logits = rng.standard_normal(1600)
    indices, weights, _ = select_cells(logits, targets, is_complete, rng)
    is_background = targets.box_weights == 0
    assert weights[is_background[indices]].sum() == pytest.approx(is_background.sum() * is_complete)
    assert (np.where(is_background, logits, -9).argmax() in indices) == is_complete
