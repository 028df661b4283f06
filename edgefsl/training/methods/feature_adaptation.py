"""Few shot learning by features adaptation with Graph Neural Networks (Nicolicioiu and Nicolicioiu).

Selected layers are modulated by FiLM, with parameters computed by attention between the image and the task's class
prototypes. The classifier is cosine similarity to class means (Proto), or a linear layer fitted per task (Inner).
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from edgefsl.networks.backbones import Backbone
from edgefsl.networks.heads import LogitScale, apply_film, compute_cosines
from edgefsl.training.methods.base import Method, MethodOptions, TaskState, compute_class_means
from edgefsl.training.methods.inner_loop import LinearClassifier, LinearClassifierOptions
from edgefsl.training.options import PositiveInt


class AdaptationOptions(MethodOptions):
    layers: Annotated[list[PositiveInt], Field(min_length=1)] = Field(default=[3, 4])


class InnerAdaptationOptions(AdaptationOptions, LinearClassifierOptions):
    pass


class Attention(nn.Module):
    """softmax((x Wq)(P Wk)ᵀ / √C) (P Wv): the message that each x (..., X, C) gathers from nodes P (..., N, C)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(channels, channels, bias=False) for _ in range(3))
        self.sqrt_channels = channels**0.5

    def forward(self, receivers: Tensor, nodes: Tensor) -> Tensor:
        affinities = self.query(receivers) @ self.key(nodes).transpose(-1, -2) / self.sqrt_channels
        return affinities.softmax(-1) @ self.value(nodes)


class SupportAttention(nn.Module):
    """Equation 4: [μ | attention(μ, P)] W. W starts at zero, so training starts from the unmodulated backbone."""

    def __init__(self, channels: int, output_multiplier: int = 2) -> None:
        super().__init__()
        self.attention = Attention(channels)
        self.mix = nn.Linear(2 * channels, output_multiplier * channels, bias=False)
        nn.init.zeros_(self.mix.weight)

    def forward(self, means: Tensor, prototypes: Tensor) -> Tensor:
        return self.mix(torch.cat([means, self.attention(means, prototypes)], dim=-1))


class SupportGraphAttention(nn.Module):
    """The four steps of message passing. Every image has its own graph, so queries stay independent."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gather = SupportAttention(channels, output_multiplier=1)
        self.reply = nn.Linear(channels, channels, bias=False)
        self.confer = Attention(channels)
        self.generate = SupportAttention(channels)

    def forward(self, means: Tensor, prototypes: Tensor) -> Tensor:
        sample = (means + self.gather(means, prototypes))[:, :, None]  # 1: prototypes to image; (T, X, 1, C)
        nodes = prototypes[:, None] + self.reply(sample)  # 2: image to every prototype; (T, X, N, C)
        nodes = nodes + self.confer(nodes, nodes)  # 3: self-attention
        return self.generate(sample, nodes)[:, :, 0]  # 4: equation 4; (T, X, 2C)


class FeatureAdaptation(Method):
    modulator_class: ClassVar[type[SupportAttention | SupportGraphAttention]]
    adapter_kind = "prototypes"
    supports_train_norm = False

    def __init__(self, backbone: Backbone, options: AdaptationOptions) -> None:
        super().__init__(backbone, options)
        self.first_layer = min(options.layers)
        self.modulators = nn.ModuleDict(
            {
                str(layer): self.modulator_class(backbone.get_modulation_channels(layer))
                for layer in sorted(options.layers)
            }
        )

    def encode_images(self, images: Tensor) -> Tensor:
        return self.backbone.forward_to_layer(images, self.first_layer)

    def compute_embeddings(self, state: TaskState, encoded: Tensor, support_one_hot: Tensor | None = None) -> Tensor:
        """Return embeddings (T, X, D). With `support_one_hot`, also store every layer's prototypes in `state`."""
        task_count, image_count = encoded.shape[:2]

        def modulate_layer(layer: int, feature_map: Tensor) -> Tensor:
            if str(layer) not in self.modulators:
                return feature_map
            means = feature_map.mean((2, 3)).reshape(task_count, image_count, -1)  # equation 2
            if support_one_hot is not None:
                state[f"prototypes_{layer}"] = compute_class_means(means, support_one_hot)  # equation 3
            film_parameters = self.modulators[str(layer)](means, state[f"prototypes_{layer}"])
            return apply_film(feature_map, film_parameters.flatten(0, 1))  # equation 1

        return self.backbone(encoded.flatten(0, 1), modulate_layer, self.first_layer).reshape(
            task_count, image_count, -1
        )


class ProtoAdaptation(FeatureAdaptation):
    options_class = AdaptationOptions
    matcher = "prototype-cosine"

    def __init__(self, backbone: Backbone, options: AdaptationOptions) -> None:
        super().__init__(backbone, options)
        self.scale = LogitScale()

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        state: TaskState = {}
        embeddings = self.compute_embeddings(state, support, support_one_hot)
        return state | {"prototypes": compute_class_means(embeddings, support_one_hot)}

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        return self.scale(compute_cosines(self.compute_embeddings(state, queries), state["prototypes"]))

    def get_matcher_parameters(self) -> dict[str, Any]:
        return {"scale": self.scale.log.exp().item()}


class InnerAdaptation(FeatureAdaptation):
    options_class = InnerAdaptationOptions
    matcher = "linear"

    def __init__(self, backbone: Backbone, options: InnerAdaptationOptions) -> None:
        super().__init__(backbone, options)
        self.last_layer = LinearClassifier(options)

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        state: TaskState = {}
        embeddings = self.compute_embeddings(state, support, support_one_hot)
        return state | self.last_layer.fit_support(lambda _: embeddings, support_one_hot)

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        return self.last_layer(state, self.compute_embeddings(state, queries))

    def get_matcher_parameters(self) -> dict[str, Any]:
        return self.last_layer.get_matcher_parameters()


class ProtoAttention(ProtoAdaptation):
    modulator_class = SupportAttention


class ProtoGraph(ProtoAdaptation):
    modulator_class = SupportGraphAttention


class InnerAttention(InnerAdaptation):
    modulator_class = SupportAttention


class InnerGraph(InnerAdaptation):
    modulator_class = SupportGraphAttention
