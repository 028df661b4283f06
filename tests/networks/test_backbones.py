import pytest
import timm
import torch

from edgefsl.errors import EdgeFSLError, InputError
from edgefsl.networks.backbones import BACKBONES, BackboneConfig, build_backbone
from edgefsl.networks.backbones.stacked import widen_state_dict
from edgefsl.networks.pooling import POOLINGS
from edgefsl.training.methods import build_method
from edgefsl.training.recipe import parse_recipe

CONVOLUTIONAL = [*BACKBONES, "resnet10t", "mobilenetv4_conv_small", "convnext_atto"]
IMAGES = torch.randint(256, (3, 64, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def build_small_backbone(name, frozen_layers=0, pretrained=False):
    backbone = build_backbone(name, BackboneConfig(64, pretrained, width=4))
    if frozen_layers:
        backbone.freeze_layers(frozen_layers)
    return backbone


def build_method_with_backbone(name, backbone):
    overrides = {"method.name": name, "data.path": "unused", "data.size": 64, "backbone.name": backbone}
    return build_method(parse_recipe({}, None, overrides), download=False).eval()


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_every_backbone_implements_the_interface(name):
    backbone = build_small_backbone(name)
    embeddings = backbone(IMAGES)
    assert embeddings.shape == (3, backbone.feature_dim)
    torch.testing.assert_close(backbone.forward_head(backbone.forward_features(IMAGES)), embeddings)
    torch.testing.assert_close(backbone(backbone.forward_to_layer(IMAGES, 3), start_layer=3), embeddings)

    feature_maps = backbone.forward_feature_maps(torch.cat([IMAGES, IMAGES], dim=2), [4, 8, 16])
    assert {stride: feature_map.shape[2:] for stride, feature_map in feature_maps.items()} == {
        4: (16, 32),
        8: (8, 16),
        16: (4, 8),
    }
    with pytest.raises(InputError, match=r"Expected strides among .*got \[3\]"):
        backbone.forward_feature_maps(IMAGES, [3])

    (embeddings * torch.randn_like(embeddings)).sum().backward()
    gradients = [parameter.grad for parameter in backbone.parameters() if parameter.requires_grad]
    assert gradients and all(gradient.isfinite().all() for gradient in gradients)


def test_fast_has_the_feature_maps_of_a_feature_pyramid():
    feature_maps = build_small_backbone("fast").forward_feature_maps(IMAGES, [8, 16, 32])
    assert [feature_map.shape[1:] for feature_map in feature_maps.values()] == [(64, 8, 8), (96, 4, 4), (960, 2, 2)]


@pytest.mark.parametrize("backbone", [name for name in CONVOLUTIONAL if name != "accurate"])  # its layers are fast's
@pytest.mark.parametrize("name", ["proto-graph", "cavia"])
def test_any_convolutional_backbone_can_be_modulated(name, backbone):
    method = build_method_with_backbone(name, backbone)
    method(IMAGES[:2], torch.arange(2), IMAGES[2:])[0, 0].backward()
    last = method.to_film if name == "cavia" else method.modulators["3"].generate.mix
    assert last.weight.grad.abs().max() > 0


def test_a_transformer_embeds_but_cannot_be_modulated():
    assert build_small_backbone("test_vit")(IMAGES).shape == (3, 64)
    with pytest.raises(InputError, match="Layer 3 cannot be modulated"):
        build_method_with_backbone("proto-graph", "test_vit")


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("size", [16, 28, 84])
def test_every_pooling_takes_every_size(pooling, size):
    backbone = build_backbone("conv4", BackboneConfig(size, width=4, pooling=pooling))
    assert backbone(torch.zeros(2, size, size, 3)).shape == (2, backbone.feature_dim)


def test_timm_models_get_normalized_rgb():
    backbone = build_small_backbone("resnet10t")
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    rgb = (IMAGES[..., [2, 1, 0]] / 255 - mean) / std
    torch.testing.assert_close(backbone(IMAGES), backbone.model(rgb.permute(0, 3, 1, 2)))


@pytest.mark.parametrize(
    ("name", "early", "late"),
    [
        ("conv4", ("blocks.0.", "blocks.1."), "blocks.2."),
        ("resnet10t", ("model.conv1", "model.layer1"), "model.layer2"),
    ],
)
def test_frozen_layers_keep_their_weights_and_statistics(name, early, late):
    backbone = build_small_backbone(name, frozen_layers=2).train()
    before = {key: value.clone() for key, value in backbone.state_dict().items()}
    backbone(IMAGES).square().sum().backward()
    torch.optim.SGD(backbone.parameters(), 0.1).step()
    changed = [key for key, value in backbone.state_dict().items() if not torch.equal(value, before[key])]
    assert not [key for key in changed if key.startswith(early)]
    assert {key.rsplit(".")[-1] for key in changed if key.startswith(late)} >= {"weight", "running_mean"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("conv5", {}, "Unknown backbone 'conv5'"),
        ("resnet10t.nonsense", {}, "Unknown backbone"),
        ("conv4", {"frozen_layers": 5}, "has 4 layers"),
    ],
)
def test_an_invalid_backbone_is_explained(name, options, message):
    with pytest.raises(InputError, match=message):
        build_small_backbone(name, **options)


def test_a_failed_download_says_what_else_to_try(monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(timm, "create_model", raise_network_error)
    with pytest.raises(EdgeFSLError, match=r"no network.*--backbone conv4"):
        build_small_backbone("resnet10t", pretrained=True)


@pytest.mark.parametrize("name", ["conv4", "resnet12"])
def test_a_widened_backbone_keeps_the_narrow_ones_features(name):
    narrow, wide = build_small_backbone(name), build_backbone(name, BackboneConfig(64, width=6)).eval()
    wide.load_state_dict(widen_state_dict(narrow.state_dict(), wide.state_dict()))
    torch.testing.assert_close(wide(IMAGES)[:, : narrow.feature_dim], narrow(IMAGES))
    assert wide(IMAGES)[:, narrow.feature_dim :].std() > 0
