"""The contract of every method, and the meta-gradients of those with an inner loop."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from training.toy import build_tiny_recipe

from edgefsl.training.methods import METHODS, build_method

parametrize_methods = pytest.mark.parametrize("name", METHODS)
LABELS = torch.tensor([0, 1, 1, 2, 2, 2, 3, 4, 5, 6, 6])  # seven ways, unequal shots


def build_perturbed_method(name, **overrides):
    """Build in double precision, with noise added so that no weight keeps a degenerate initial value."""
    torch.manual_seed(0)
    method = build_method(build_tiny_recipe(name, **overrides)).double().eval()
    for weight in method.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return method


def generate_images(*counts, seed=0):
    coarse = torch.randint(256, (*counts, 4, 4, 3), generator=torch.Generator().manual_seed(seed))
    noise = torch.randint(30, (*counts, 32, 32, 3), generator=torch.Generator().manual_seed(seed))
    return (coarse.repeat_interleave(8, -2).repeat_interleave(8, -3) * 0.8 + noise).to(torch.uint8)


SUPPORT, QUERIES = generate_images(len(LABELS)), generate_images(4, seed=1)


@parametrize_methods
def test_the_order_of_classes_and_shots_does_not_matter(name):
    method, class_permutation, shot_permutation = (
        build_perturbed_method(name),
        torch.randperm(7),
        torch.randperm(len(LABELS)),
    )
    scores = method(SUPPORT, LABELS, QUERIES)
    assert scores.shape == (4, 7)
    assert scores.std(1).min() > 0
    torch.testing.assert_close(
        method(SUPPORT[shot_permutation], class_permutation[LABELS][shot_permutation], QUERIES)[:, class_permutation],
        scores,
    )


@parametrize_methods
def test_scores_never_depend_on_the_other_queries(name):
    method = build_perturbed_method(name)
    alone = torch.cat([method(SUPPORT, LABELS, query[None]) for query in QUERIES])
    torch.testing.assert_close(method(SUPPORT, LABELS, QUERIES), alone)


@parametrize_methods
def test_tasks_in_one_batch_are_independent(name):
    method, support, queries = (
        build_perturbed_method(name),
        generate_images(2, len(LABELS)),
        generate_images(2, 3, seed=1),
    )
    encoded_support, encoded_queries = (
        torch.stack([method.encode_images(task) for task in images]) for images in (support, queries)
    )
    together = method.score_queries(method.fit_support(encoded_support, F.one_hot(LABELS).double()), encoded_queries)
    torch.testing.assert_close(together, torch.stack([method(support[i], LABELS, queries[i]) for i in range(2)]))


@parametrize_methods
def test_a_single_class_is_enough(name):
    scores = build_perturbed_method(name)(SUPPORT[:1], LABELS[:1], QUERIES)
    assert scores.shape == (4, 1)
    assert scores.isfinite().all()


@parametrize_methods
def test_fitting_needs_no_gradient_mode_and_changes_no_weight(name):
    method = build_perturbed_method(name)
    before = {key: value.clone() for key, value in method.state_dict().items()}
    with torch.no_grad():
        scores = method(SUPPORT, LABELS, QUERIES)
    torch.testing.assert_close(scores, method(SUPPORT, LABELS, QUERIES))
    torch.testing.assert_close(method.state_dict(), before, rtol=0, atol=0)


def compute_episode_loss(method):
    support, queries = (method.encode_images(images)[None] for images in (SUPPORT[:4], QUERIES))
    support_one_hot = F.one_hot(LABELS[:4]).double()
    return method.compute_loss(support, support_one_hot, queries, support_one_hot)


def compute_directional_derivatives(method):
    """Return the derivative along a random direction per weight tensor, by autograd and by central difference."""
    compute_episode_loss(method).backward()
    analytic, numeric = [], []
    for weight in method.parameters():
        direction, start, losses = torch.randn_like(weight), weight.data.clone(), []
        analytic.append((weight.grad * direction).sum().item())
        for step in 1e-8, -1e-8:  # small enough to cross no kink of a ReLU
            weight.data = start + step * direction
            with torch.no_grad():
                losses.append(compute_episode_loss(method).item())
        weight.data = start
        numeric.append((losses[0] - losses[1]) / 2e-8)
    return np.array(analytic), np.array(numeric)


@pytest.mark.parametrize("name", ["maml", "cavia", "inner-attention", "inner-graph"])
def test_meta_gradients_match_finite_differences(name):
    analytic, numeric = compute_directional_derivatives(build_perturbed_method(name, method__inner_steps=3))
    assert np.all(analytic != 0)
    np.testing.assert_allclose(analytic, numeric, rtol=1e-4, atol=1e-6)


def test_first_order_maml_takes_the_gradient_at_the_adapted_weights():
    method, support_one_hot = build_perturbed_method("maml", method__first_order=True), F.one_hot(LABELS[:4]).double()
    with torch.no_grad():
        state = method.fit_support(SUPPORT[None, :4], support_one_hot)
    adapted = state["backbone.blocks.0.0.weight"].requires_grad_()
    F.cross_entropy(method.score_queries(state, QUERIES[None])[0], support_one_hot).backward()
    compute_episode_loss(method).backward()
    torch.testing.assert_close(method.backbone.blocks[0][0].weight.grad, adapted.grad[0])

    exact = build_perturbed_method("maml")
    compute_episode_loss(exact).backward()
    assert not torch.allclose(exact.backbone.blocks[0][0].weight.grad, adapted.grad[0], rtol=0.01)


@pytest.mark.parametrize("clip", [0.01, 1e6])
def test_mamls_inner_loop_is_clipped_gradient_descent(clip):
    method, copy, support_one_hot = (
        build_perturbed_method("maml", method__inner_clip=clip),
        build_perturbed_method("maml"),
        F.one_hot(LABELS[:2]).double(),
    )
    state = method.fit_support(SUPPORT[None, :2], support_one_hot)
    head = torch.zeros(1, 2, copy.backbone.feature_dim, dtype=torch.double, requires_grad=True)
    groups = [{"params": copy.backbone.parameters()}, {"params": [head], "lr": copy.options.last_layer_lr}]
    optimizer = torch.optim.SGD(groups, lr=copy.options.inner_lr)
    for _ in range(copy.options.inner_steps):
        optimizer.zero_grad()
        scores = copy.last_layer({"weight": head, "center": state["center"].detach()}, copy.backbone(SUPPORT[:2]))
        F.cross_entropy(scores[0], support_one_hot).backward()
        torch.nn.utils.clip_grad_norm_(copy.backbone.parameters(), clip)
        optimizer.step()
    for name, weight in copy.backbone.named_parameters():
        torch.testing.assert_close(state[f"backbone.{name}"][0], weight)
    torch.testing.assert_close(state["weight"], head)


def test_cavia_adapts_its_context_and_no_backbone_weight():
    method = build_perturbed_method("cavia")
    state = method.fit_support(method.encode_images(SUPPORT)[None], F.one_hot(LABELS).double())
    assert set(state) == {"context", "weight", "center"}
    assert state["context"].abs().max() > 0


@pytest.mark.parametrize("name", ["proto-attention", "proto-graph"])
def test_adaptation_starts_as_protonet_and_then_departs_from_it(name):
    adapted, plain = (build_method(build_tiny_recipe(method_name)).eval() for method_name in (name, "protonet"))
    plain.backbone.load_state_dict(adapted.backbone.state_dict())
    torch.testing.assert_close(adapted(SUPPORT, LABELS, QUERIES), plain(SUPPORT, LABELS, QUERIES))
    for weight in adapted.modulators.parameters():
        torch.nn.init.normal_(weight)
    assert not torch.allclose(adapted(SUPPORT, LABELS, QUERIES), plain(SUPPORT, LABELS, QUERIES))


class ScoringNetwork(torch.nn.Module):
    def __init__(self, method, names):
        super().__init__()
        self.method, self.names = method, names

    def forward(self, image, *state):
        return self.method.score_queries(
            dict(zip(self.names, state, strict=True)), self.method.encode_images(image)[None]
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", [name for name in METHODS if name != "maml"])
@torch.no_grad()
def test_one_exported_graph_serves_any_number_of_classes(name):
    method = build_perturbed_method(name).float()
    few, many = (
        method.fit_support(method.encode_images(SUPPORT[:n])[None], F.one_hot(LABELS[:n]).float()) for n in (4, 11)
    )
    axes = {key: [axis for axis, size in enumerate(few[key].shape) if size != many[key].shape[axis]] for key in few}
    graph = io.BytesIO()
    torch.onnx.export(
        ScoringNetwork(method, list(few)).eval(),
        (QUERIES[:1], *few.values()),
        graph,
        input_names=["image", *few],
        dynamic_axes={key: {axis: f"{key}_{axis}" for axis in dynamic_axes} for key, dynamic_axes in axes.items()},
        opset_version=17,
        dynamo=False,
    )
    inputs = {"image": QUERIES[1:2].numpy()} | {key: value.numpy() for key, value in many.items()}
    (scores,) = onnxruntime.InferenceSession(graph.getvalue()).run(None, inputs)
    np.testing.assert_allclose(scores[0], method(SUPPORT, LABELS, QUERIES[1:2]), atol=1e-3)


def test_maml_adapts_only_the_layers_that_are_not_frozen():
    method = build_perturbed_method("maml", backbone__frozen_layers=2)
    state = method.fit_support(method.encode_images(SUPPORT)[None], F.one_hot(LABELS).double())
    assert {name.split(".")[2] for name in state if name.startswith("backbone.")} == {"2", "3"}
    torch.testing.assert_close(
        method.compute_embeddings({}, method.encode_images(QUERIES)[None])[0], method.backbone(QUERIES)
    )
