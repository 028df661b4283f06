import pytest
import torch

from edgefsl.training.muon import Muon, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(16, 72), (64, 27)])
def test_orthogonalizing_keeps_the_singular_vectors_and_levels_the_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    result = orthogonalize_matrix(left * torch.linspace(1, 0.05, len(right)) @ right)
    values = (left.T @ result @ right.T).diagonal()
    torch.testing.assert_close(left * values @ right, result, atol=1e-4, rtol=0)
    assert values.min() > values.max() / 2


@pytest.mark.parametrize(("gradient_scale", "expected"), [(0.0, 0.0), (1e-4, 0.01), (1e4, 0.01)])
def test_a_kernel_descends_by_a_fixed_fraction_of_its_norm(gradient_scale, expected):
    torch.manual_seed(0)
    kernel = torch.nn.Parameter(torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last))
    start, kernel.grad = kernel.detach().clone(), gradient_scale * torch.randn_like(kernel)
    Muon([{"params": [kernel], "lr": 0.01, "weight_decay": 0.1}]).step()
    change = kernel.detach() - start
    assert (change.norm() / start.norm()).item() == pytest.approx(expected, abs=1e-5)
    assert (change * kernel.grad).sum() <= 0


def test_other_parameters_follow_sgd_with_nesterov_momentum():
    actual, expected = (torch.nn.Parameter(torch.arange(6.0).view(2, 3)) for _ in range(2))
    muon = Muon([{"params": [actual], "lr": 0.1, "weight_decay": 0.01}])
    sgd = torch.optim.SGD([expected], 0.1, momentum=0.9, weight_decay=0.01, nesterov=True)
    for _ in range(4):
        for parameter, optimizer in (actual, muon), (expected, sgd):
            parameter.grad = parameter.detach().sin()
            optimizer.step()
    torch.testing.assert_close(actual, expected)
