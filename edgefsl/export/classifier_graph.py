"""A fitted classifier as ONNX nodes: the same computation as matchers/rankers.py and matchers/open_set.py."""

import numpy as np
import onnx

from edgefsl.graph.splicing import add_l2_normalization, insert_nodes
from edgefsl.graph.tensors import OUTPUT_NAME
from edgefsl.matchers import open_set
from edgefsl.matchers.classifier import Classifier
from edgefsl.matchers.rankers import Attention, Linear, PairHead, Ranker
from edgefsl.matchers.row_blocks import join_rows

_NORMALIZED, _DIRECTIONS = "head/normalized", "head/directions"
_INFINITY = 6e4  # a finite substitute, within FP16's range

_LINEAR = """
    products = MatMul(features, weight)
    result = Add(products, bias)
"""
_PAIR_HEAD = """
    query = Unsqueeze(features, second_axis)
    differences = Sub(query, shots)
    absolute_differences = Abs(differences)
    pair_logits = MatMul(absolute_differences, weight)
    result = Flatten(pair_logits)
"""
_GROUP_BY_CLASS = """
    gathered = Gather <axis = 1> (shot_logits, shot_indices)
    grouped = Add(gathered, padding)
    maxima = ReduceMax <axes = [2]> (grouped)
"""
_MAX_POOLING = "scores = Flatten(maxima)"
_LOG_SUM_EXP_POOLING = """
    shifted = Sub(grouped, maxima)
    log_sums = ReduceLogSumExp <axes = [2]> (shifted)
    totals = Add(maxima, log_sums)
    scores = Flatten(totals)
"""
_SUBSPACE_NORM = """
    projected = MatMul(directions, basis)
    subspace_norm = ReduceSumSquare <axes = [1]> (projected)
"""
_COMPLEMENT_QUERY_NORM = "query_norm = Sub(one, subspace_norm)"
_SUBSPACE_QUERY_NORM = "query_norm = Identity(subspace_norm)"
# Every tensor named *_norm or *_norms holds squared norms. The label is decided on the logit, since the score saturates
# within 6e-8 of 1 in FP32, and within 5e-4 in FP16.
_OPEN_SET_SCORE = """
    nearest_column = ArgMax <axis = 1> (scores)
    nearest_index = Reshape(nearest_column, flat_shape)
    products = MatMul(directions, prototypes)
    doubled = Add(products, products)
    similarities = Sub(doubled, prototype_norms)
    nearest_similarity = GatherElements <axis = 1> (similarities, nearest_column)
    differences = Sub(nearest_similarity, similarities)
    nearest_distances = Gather(squared_distances, nearest_index)
    margins = Div(differences, nearest_distances)
    is_nearest = Equal(nearest_column, prototype_indices)
    competitor_margins = Where(is_nearest, infinity, margins)
    min_margin = ReduceMin <axes = [1]> (competitor_margins)
    origin_margin = Gather <axis = 1> (margins, origin_index)

    nearest_neighbors = Gather(neighbors, nearest_index)
    neighbor_products = GatherElements <axis = 1> (products, nearest_neighbors)
    clamped = Max(query_norm, min_squared_norm)
    query_length = Sqrt(clamped)
    unit_products = Div(neighbor_products, query_length)
    product_row = Unsqueeze(unit_products, second_axis)
    nearest_map = Gather(neighbor_maps, nearest_index)
    mapped_row = MatMul(product_row, nearest_map)
    mapped = Flatten(mapped_row)
    cosine, coefficient, deviations = Split <axis = 1> (mapped, map_sizes)
    clamped_cosine = Min(cosine, one)
    distance = Sub(one, clamped_cosine)
    offset_distance = Add(distance, log_distance_offset)
    log_distance = Log(offset_distance)
    deviation = ReduceL2 <axes = [1]> (deviations)
    features = Concat <axis = 1> (min_margin, origin_margin, distance, log_distance, coefficient, deviation)

    nearest_weights = Gather(weights, nearest_index)
    terms = Mul(features, nearest_weights)
    evidence = ReduceSum(terms, second_axis)
    nearest_bias = Gather(biases, nearest_column)
    logit = Add(evidence, nearest_bias)
    probability = Sigmoid(logit)

    background_margins = Max(competitor_margins, margin_floors)
    min_background_margin = ReduceMin <axes = [1]> (background_margins)
    is_foreground = Greater(min_background_margin, zero)
    masked = Where(is_foreground, probability, zero)
    direction_sum = ReduceSum(directions, second_axis)
    nan_if_not_finite = Mul(direction_sum, zero)
    score_column = Add(masked, nan_if_not_finite)
    score = Reshape(score_column, flat_shape)

    nearest = Cast <to = 6> (nearest_index)
    checked_logit = Add(logit, nan_if_not_finite)
    is_accepted = GreaterOrEqual(checked_logit, threshold_logit)
    is_known_column = And(is_accepted, is_foreground)
    is_known = Reshape(is_known_column, flat_shape)
    label = Where(is_known, nearest, unknown_label)
"""
_FEATURE_SIGNS = np.array([1, 1, -1, -1, 1, -1])  # the graph negates no feature, so their weights are negated


def add_classifier(model: onnx.ModelProto, classifier: Classifier, threshold: float) -> None:
    """Append the nodes that compute `scores`, `nearest`, `score` and `label` from the embedding."""
    add_l2_normalization(model, OUTPUT_NAME, _NORMALIZED)
    centering = "centered = Sub(embedding, center)"
    insert_nodes(model, "head", centering, {"center": classifier.center}, embedding=OUTPUT_NAME)
    add_l2_normalization(model, "head/centered", _DIRECTIONS)
    _add_ranker(model, classifier.ranker)
    _add_open_set_scorer(model, classifier, threshold)


def _add_ranker(model: onnx.ModelProto, ranker: Ranker) -> None:
    if isinstance(ranker, Linear):
        features = _NORMALIZED if ranker.uses_normalized_input else OUTPUT_NAME
        if ranker.uses_centered_input:
            features = _DIRECTIONS
        constants = {"weight": ranker.weight.T, "bias": ranker.bias}
        insert_nodes(model, "rank", _LINEAR, constants, features=features, result="scores")
        return
    is_attention = isinstance(ranker, Attention)
    if isinstance(ranker, PairHead):
        shot_count = len(ranker.shots)
        constants = {"shots": ranker.shots, "weight": ranker.weight[:, None], "second_axis": np.array([1])}
        insert_nodes(model, "rank", _PAIR_HEAD, constants, features=_NORMALIZED)
    else:
        shot_count = len(ranker.weight)
        constants = {"weight": ranker.weight.T, "bias": getattr(ranker, "bias", np.zeros(shot_count))}
        insert_nodes(model, "rank", _LINEAR, constants, features=_NORMALIZED if is_attention else OUTPUT_NAME)
    counts = np.diff(ranker.starts, append=shot_count)[:, None]  # (classes, 1)
    offsets = np.arange(counts.max())  # every class is padded to the maximum shot count
    constants = {
        "shot_indices": ranker.starts[:, None] + np.minimum(offsets, counts - 1),
        "padding": np.where(offsets < counts, 0, -_INFINITY / 2),
    }
    text = _GROUP_BY_CLASS + (_LOG_SUM_EXP_POOLING if is_attention else _MAX_POOLING)
    insert_nodes(model, "group", text, constants, shot_logits="rank/result", scores="scores")


def _add_open_set_scorer(model: onnx.ModelProto, classifier: Classifier, threshold: float) -> None:
    scorer = classifier.open_set_scorer
    projection = join_rows(scorer.projection, len(classifier.center))
    class_count, prototype_count = scorer.squared_distances.shape  # prototypes: classes, background shots, the center
    prototype_indices = np.arange(prototype_count)
    is_background = (class_count <= prototype_indices) & (prototype_indices < prototype_count - 1)
    constants = {
        "prototypes": projection[:prototype_count].T,
        "prototype_norms": scorer.squared_norms,
        "squared_distances": scorer.squared_distances,
        "origin_index": np.array([prototype_count - 1]),
        "neighbors": scorer.neighbors,
        "neighbor_maps": scorer.neighbor_maps.swapaxes(1, 2),
        "map_sizes": np.array([1, 1, scorer.neighbors.shape[1]]),
        "min_squared_norm": open_set.MIN_SQUARED_NORM,
        "log_distance_offset": open_set.LOG_DISTANCE_OFFSET,
        "weights": _FEATURE_SIGNS * scorer.weights / scorer.scale,
        "biases": (scorer.biases - scorer.median) / scorer.scale,
        "margin_floors": np.where(is_background, -1.0, 1.0),  # only a background shot's margin can stay below 0
        "prototype_indices": prototype_indices,
        "threshold_logit": np.log(threshold / (1 - threshold)),
        "unknown_label": np.int32(-1),
        "flat_shape": np.array([-1]),
        "second_axis": np.array([1]),
    } | {"infinity": _INFINITY, "zero": 0.0, "one": 1.0}
    text = (_COMPLEMENT_QUERY_NORM if scorer.is_complement else _SUBSPACE_QUERY_NORM) + _OPEN_SET_SCORE
    if len(basis := projection[prototype_count:]):
        constants["basis"] = basis.T
        text = _SUBSPACE_NORM + text
    else:
        constants["subspace_norm"] = 0.0
    outputs = {name: name for name in ("scores", "nearest", "score", "label")}
    insert_nodes(model, "open_set", text, constants, False, directions=_DIRECTIONS, **outputs)
