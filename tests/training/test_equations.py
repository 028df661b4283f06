"""Losses and equations against small cases computed without the code under test."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from easyfsl import methods as easyfsl
from training.toy import build_tiny_recipe

from edgefsl.networks.heads import apply_film
from edgefsl.training.methods import METHODS
from edgefsl.training.methods.feature_adaptation import SupportAttention, SupportGraphAttention


def build_feature_method(name, feature_dim=2, scale=None, **overrides):
    method = METHODS[name](SimpleNamespace(feature_dim=feature_dim), build_tiny_recipe(name, **overrides).method)
    if scale:
        method.scale.log.data.fill_(math.log(scale))
    return method


def compute_episode_loss(method, support, labels, queries, query_one_hot):
    support_one_hot = F.one_hot(torch.tensor(labels)).float()
    query_one_hot = F.one_hot(torch.tensor(query_one_hot), support_one_hot.shape[1]).float()
    return method.compute_loss(
        torch.tensor([support]).float(), support_one_hot, torch.tensor([queries]).float(), query_one_hot
    ).item()


def make_unit_vectors(*degrees):
    return [[math.cos(math.radians(angle)), math.sin(math.radians(angle))] for angle in degrees]


def test_protonet_euclidean_loss():
    # The prototypes are (1, 0) and (0, 2): squared distances 1 and 2 from the query.
    method = build_feature_method("protonet", scale=1, method__distance="euclidean")
    loss = compute_episode_loss(method, [[0, 0], [2, 0], [0, 2]], [0, 0, 1], [[1, 1]], [0])
    assert loss == pytest.approx(math.log(1 + math.exp(-1)))


def test_protonet_cosine_loss():
    # The cosines are 0.6 and 0.8.
    loss = compute_episode_loss(build_feature_method("protonet", scale=10), [[5, 0], [0, 2]], [0, 1], [[3, 4]], [0])
    assert loss == pytest.approx(math.log(1 + math.exp(2)))


def test_matching_loss():
    # The cosines are 1 and 0 for the true class, and −1 for the other.
    loss = compute_episode_loss(
        build_feature_method("matching", scale=1), make_unit_vectors(0, 90, 180), [0, 0, 1], make_unit_vectors(0), [0]
    )
    assert loss == pytest.approx(-math.log((math.e + 1) / (math.e + 1 + 1 / math.e)), abs=1e-6)


def test_pair_loss_weighs_one_positive_as_much_as_two_negatives():
    method = build_feature_method("siamese-pairs")
    method.head.weight.data, method.head.bias.data = torch.tensor([[-1.0, -2.0]]), torch.tensor([1.0])
    # |a − b| is (0, 0), (1, 1) and (2, 0), so the logits are 1, −2 and −1.
    same = [1 / (1 + math.exp(-logit)) for logit in (1, -2, -1)]
    expected = -math.log(same[0]) / 2 - math.log(1 - same[1]) / 4 - math.log(1 - same[2]) / 4
    assert compute_episode_loss(
        method, make_unit_vectors(0, 90, 180), [0, 1, 2], make_unit_vectors(0), [0]
    ) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("negatives", "expected"),
    [((0, 90, 180), 1 + 1.5 - 2), ((0, 30), 1 + 1.5 - (2 - 3**0.5)), ((120, 180), 0)],
    ids=["nearest beyond the positive", "none beyond: the farthest", "margin met"],
)
def test_semi_hard_triplet_loss(negatives, expected):
    # At an angle a, the squared distance is 2 − 2 cos a: 1 for the positive.
    method = build_feature_method("siamese-triplet", method__margin=1.5)
    loss = compute_episode_loss(
        method, make_unit_vectors(60, *negatives), [0] + [1] * len(negatives), make_unit_vectors(0), [0]
    )
    assert loss == pytest.approx(expected, abs=1e-6)


def test_random_triplets_sample_every_negative():
    torch.manual_seed(0)
    method = build_feature_method("siamese-triplet", method__margin=1.5, method__mining="random")
    losses = {
        round(
            compute_episode_loss(method, make_unit_vectors(60, 0, 90, 180), [0, 1, 1, 2], make_unit_vectors(0), [0]), 4
        )
        for _ in range(40)
    }
    assert losses == {2.5, 0.5, 0}


def test_the_last_layer_descends_on_class_balanced_cross_entropy():
    rng, labels = np.random.default_rng(0), np.array([0, 0, 0, 1, 2])
    features = rng.normal(size=(6, 4))
    normalized = features / np.linalg.norm(features, axis=1, keepdims=True)
    inputs = 10 * (normalized - np.mean([normalized[:5][labels == way].mean(0) for way in range(3)], axis=0))
    weight = np.zeros((3, 4))
    for _ in range(3):
        gradient = np.zeros_like(weight)
        for shot, label in zip(inputs[:5], labels, strict=True):
            exponentials = np.exp(weight @ shot)
            gradient += np.outer(exponentials / exponentials.sum() - np.eye(3)[label], shot) / (
                3 * np.sum(labels == label)
            )
        weight -= 0.02 * gradient
    logits = weight @ inputs[5]
    method = build_feature_method("baseline", 4, method__inner_steps=3, method__last_layer_lr=0.02)
    loss = compute_episode_loss(method, features[:5].tolist(), labels.tolist(), features[5:].tolist(), [1])
    assert loss == pytest.approx(np.log(np.exp(logits).sum()) - logits[1], abs=1e-5)


def test_equation_1():
    maps = torch.tensor([[[[1.0, 2.0]], [[3.0, 4.0]]]])
    assert apply_film(maps, torch.tensor([[1.0, -0.5, 10.0, 20.0]])).flatten().tolist() == [12, 14, 21.5, 22]


def get_weight_matrix(linear):
    return linear.weight.detach().numpy().T


def compute_attention(attention, node, neighbors):
    """Compute the message to `node` with an explicit loop over `neighbors`."""
    query = node @ get_weight_matrix(attention.query)
    exponentials = [
        math.exp(query @ (neighbor @ get_weight_matrix(attention.key)) / math.sqrt(len(node))) for neighbor in neighbors
    ]
    return sum(
        exponential / sum(exponentials) * (neighbor @ get_weight_matrix(attention.value))
        for exponential, neighbor in zip(exponentials, neighbors, strict=True)
    )


def compute_equation_4(module, mean, prototypes):
    return np.concatenate([mean, compute_attention(module.attention, mean, prototypes)]) @ get_weight_matrix(module.mix)


def pass_graph_messages(module, mean, prototypes):
    sample = mean + compute_equation_4(module.gather, mean, prototypes)
    nodes = [prototype + sample @ get_weight_matrix(module.reply) for prototype in prototypes]
    nodes = [node + compute_attention(module.confer, node, nodes) for node in nodes]
    return compute_equation_4(module.generate, sample, nodes)


@pytest.mark.parametrize(
    ("module_class", "reference"),
    [(SupportAttention, compute_equation_4), (SupportGraphAttention, pass_graph_messages)],
)
def test_gamma_and_beta_follow_the_paper(module_class, reference):
    torch.manual_seed(0)
    module = module_class(3).double()
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    means, prototypes = torch.randn(2, 3).double(), torch.randn(4, 3).double()
    expected = [reference(module, mean, prototypes.numpy()) for mean in means.numpy()]
    np.testing.assert_allclose(module(means[None], prototypes[None])[0].detach(), expected)


@pytest.fixture
def task():
    torch.manual_seed(0)
    return torch.randn(7, 16), torch.tensor([2, 0, 1, 1, 2, 2, 3]), torch.randn(5, 16)


def compute_both_scores(method, reference, support, labels, queries):
    reference.process_support_set(support, labels)
    return method.score_queries(method.fit_support(support[None], F.one_hot(labels).float()), queries[None])[
        0
    ], reference(queries)


def test_euclidean_protonet_agrees_with_easyfsl(task):
    method = build_feature_method("protonet", 16, scale=1, method__distance="euclidean")
    method, reference = compute_both_scores(method, easyfsl.PrototypicalNetworks(), *task)
    torch.testing.assert_close(method, -reference.square())  # easyfsl takes the root; the paper does not


def test_cosine_protonet_agrees_with_easyfsl(task):
    torch.testing.assert_close(
        *compute_both_scores(build_feature_method("protonet", 16, scale=1), easyfsl.SimpleShot(), *task)
    )


def test_matching_agrees_with_easyfsl_without_its_lstms(task):
    reference = easyfsl.MatchingNetworks(feature_dimension=16)
    reference.encode_support_features = lambda support: support
    reference.encode_query_features = lambda queries: 3 * F.normalize(queries)
    torch.testing.assert_close(
        *compute_both_scores(build_feature_method("matching", 16, scale=3), reference, *task), atol=1e-4, rtol=0
    )
