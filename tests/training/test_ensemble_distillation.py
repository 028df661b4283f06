import pytest
import torch
from training.toy import build_tiny_recipe, train_to_checkpoint, write_classes

from edgefsl.datasets.splits import Dataset
from edgefsl.errors import InputError
from edgefsl.networks.heads import compute_cosines
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.ensemble_distillation import compute_similarity_error
from edgefsl.training.recipe import parse_recipe


@pytest.fixture(scope="module")
def first_path(image_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("teachers") / "first.safetensors"
    train_to_checkpoint(build_tiny_recipe("baseline", image_directory), path)
    return path


def train_from(start_path, data, output_path, **overrides):
    overrides |= {"backbone__checkpoint": str(start_path), "backbone__frozen_layers": 2, "pretrain__cache_frozen": True}
    overrides |= {"pretrain__steps": 80, "pretrain__validate_every": 80, "pretrain__validate_start": False}
    overrides |= {"pretrain__optimizer": "muon", "pretrain__lr": 0.03}
    return train_to_checkpoint(build_tiny_recipe("baseline", data, **overrides), output_path)


def test_the_error_is_that_of_the_pairwise_products():
    generator = torch.Generator().manual_seed(0)
    outputs, targets = (torch.randn(30, width, generator=generator) for width in (4, 9))
    expected = (outputs @ outputs.T - targets @ targets.T).square().sum() / (targets @ targets.T).square().sum()
    torch.testing.assert_close(compute_similarity_error(outputs, targets), expected)


def test_the_student_approaches_its_teachers_similarities(first_path, image_directory, tmp_path):
    second_path, other_data = tmp_path / "second.safetensors", write_classes(tmp_path / "other", first_index=15)
    second = train_from(first_path, other_data, second_path)
    teachers = [str(second_path)] * 2
    student = train_from(first_path, image_directory, tmp_path / "student.safetensors", pretrain__teachers=teachers)

    images = torch.tensor(Dataset(image_directory).get_split("train").load_images(32))
    embeddings = [checkpoint.method.backbone(images) for checkpoint in (Checkpoint.load(first_path), student, second)]
    start, actual, expected = (compute_cosines(values, values) for values in embeddings)
    error_ratio = ((actual - expected).norm() / (start - expected).norm()).item()
    assert error_ratio < 0.7
    assert student.metadata.trained_on == second.metadata.trained_on  # which the student's own data lacks in part
    assert student.recipe.pretrain.teachers == ["second.safetensors"] * 2


@pytest.mark.parametrize("overrides", [{"seed": 1}, {"backbone__width": 4}, {"backbone__name": "resnet12"}])
def test_a_teacher_with_other_frozen_layers_is_refused(overrides, first_path, image_directory, tmp_path):
    path = tmp_path / "other.safetensors"
    train_to_checkpoint(build_tiny_recipe("baseline", image_directory, **overrides), path)
    with pytest.raises(InputError, match=r"other\.safetensors cannot be one of pretrain\.teachers"):
        train_from(first_path, image_directory, tmp_path / "student.safetensors", pretrain__teachers=[str(path)])


def test_teachers_are_relative_to_the_recipe_and_need_the_cache(tmp_path):
    def parse_with_cache(is_cached):
        table = {"pretrain": {"teachers": ["a.safetensors"], "cache_frozen": is_cached}}
        settings = {"data.path": "d", "method.name": "baseline", "backbone.name": "conv4", "backbone.frozen_layers": 1}
        return parse_recipe(table, tmp_path / "recipe.toml", settings)

    assert parse_with_cache(True).pretrain.teachers == [str(tmp_path / "a.safetensors")]
    with pytest.raises(InputError, match=r"needs pretrain\.cache_frozen"):
        parse_with_cache(False)
