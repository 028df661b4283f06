"""From a method's recipe to its checkpoint: pretraining, then episodic training."""

import re
from pathlib import Path

import torch

from edgefsl.datasets.episodes import EpisodeSampler
from edgefsl.datasets.images import Split
from edgefsl.datasets.splits import Dataset
from edgefsl.errors import InputError
from edgefsl.evaluation.held_out import HeldOutSet
from edgefsl.evaluation.protocol import EvaluationConfig, summarize_accuracies
from edgefsl.networks.backbones.stacked import widen_state_dict
from edgefsl.training.checkpoint import Checkpoint, CheckpointMetadata, load_weights
from edgefsl.training.devices import ImageStore, move_to_device, uses_bfloat16
from edgefsl.training.ensemble_distillation import DistillationStage, load_teacher
from edgefsl.training.frozen_cache import CachedPretrainingStage
from edgefsl.training.matcher_selection import select_matcher
from edgefsl.training.methods import build_method
from edgefsl.training.methods.base import Method
from edgefsl.training.plots import plot_learning_curves
from edgefsl.training.recipe import BackboneOptions, Recipe
from edgefsl.training.stages import EpisodicStage, PretrainingStage, Stage, TrainingData, compute_validation_accuracies
from edgefsl.training.trainer import Trainer, TrainingContext, require_same_run


def train_method(recipe: Recipe, output_path: Path, context: TrainingContext, restart: bool = False) -> Checkpoint:
    """Write the checkpoint `output_path` and its learning curves. Unless `restart`, resume an interrupted run."""
    if output_path.suffix != ".safetensors" or output_path.is_dir():
        raise InputError(f"{output_path} cannot be the checkpoint. Give --out a file name that ends in .safetensors.")
    train_split, validation_split = _load_splits(recipe)
    shape = recipe.validation
    sampler = EpisodeSampler.create_for_split(validation_split, shape.ways, shape.shots, shape.queries)
    validation_indices = sampler.sample_episodes(shape.episodes, recipe.seed)
    history = context.create_history(recipe.strip_directories(), train_split.fingerprint + validation_split.fingerprint)
    trainer = Trainer(context, history, output_path.with_suffix(".resume"), restart)
    if output_path.exists() and not restart and not trainer.resume_state:
        checkpoint = Checkpoint.load(output_path)
        require_same_run(history, checkpoint.metadata.training, output_path)
        context.report(f"{output_path} is already trained. To train it again, add --restart.")
        return checkpoint

    torch.manual_seed(recipe.seed)
    method, trained_classes = build_method(recipe), set(train_split.names)
    if recipe.backbone.checkpoint:
        trained_classes.update(_load_backbone(method, recipe.backbone, Path(recipe.backbone.checkpoint)))
    teachers = [load_teacher(Path(path), method.backbone) for path in recipe.pretrain.teachers]
    trained_classes.update(*(teacher.metadata.trained_on for teacher in teachers))
    if recipe.backbone.pretrained and any(re.fullmatch(r"n\d{8}", name) for name in validation_split.names):
        context.report("These are ImageNet classes, which the pretrained weights have seen: accuracy is overestimated.")
    context.report(
        f"Training {recipe.method.name} with {recipe.backbone.name} on {len(train_split.classes)} classes, "
        f"validating on {len(validation_split.classes)} ({history.hardware})."
    )
    train_images, validation_images = (
        ImageStore(split.load_images(recipe.data.size, context.track), context.device)
        for split in (train_split, validation_split)
    )
    data = TrainingData(train_split, train_images, validation_images, validation_indices)
    stages: list[Stage] = []
    move_to_device(method, context.device)
    if recipe.pretrain.steps and teachers:
        backbones = [teacher.method.backbone for teacher in teachers]
        stages.append(DistillationStage(method, recipe, data, context.track, backbones))
    elif recipe.pretrain.steps and recipe.pretrain.cache_frozen:
        stages.append(CachedPretrainingStage(method, recipe, data, context.track))
    elif recipe.pretrain.steps:
        stages.append(PretrainingStage(method, recipe, data))
    if recipe.episodes.steps:
        stages.append(EpisodicStage(method, recipe, data))
    for stage in stages:
        move_to_device(stage, context.device)
    trainer.run_stages(stages)

    trial = EvaluationConfig(
        "val", shots=shape.shots, seed=recipe.seed, bfloat16=uses_bfloat16(recipe.precision, context.device)
    )
    accuracies = compute_validation_accuracies(method, recipe, data)
    metadata = CheckpointMetadata(
        training=trainer.history,
        trained_on=sorted(trained_classes),
        validated_on=sorted(validation_split.names),
        scores=[summarize_accuracies(accuracies, validation_indices, Path(recipe.data.path), trial)],
    )
    if method.matcher and not method.adapter_kind:  # an adapter is trained together with its matcher
        held_out = HeldOutSet.load(validation_split, recipe.data.size, recipe.seed)
        metadata.matcher = select_matcher(method, held_out, context.device, context.report)
    checkpoint = Checkpoint(method, metadata)
    if context.distributed.rank == 0:
        checkpoint.save(output_path)
        trainer.resume_path.unlink(missing_ok=True)
        if stages:
            plot_learning_curves(trainer.history, output_path.with_suffix(".png"))
    return checkpoint


def _load_splits(recipe: Recipe) -> tuple[Split, Split]:
    directory = Path(recipe.data.path)
    dataset = Dataset(directory, recipe.data.protocol, recipe.seed)
    train_split, validation_split = dataset.get_split("train"), dataset.get_split("val")
    if shared_classes := sorted(train_split.names & validation_split.names):
        raise InputError(
            f"train and val share {len(shared_classes)} classes, such as {shared_classes[0]}. Few-shot validation "
            f"needs disjoint classes. To split them automatically, give --data {directory / 'train'}."
        )
    return train_split, validation_split


def _load_backbone(method: Method, options: BackboneOptions, checkpoint_path: Path) -> list[str]:
    """Copy the backbone weights at `checkpoint_path` into `method`, and return the classes they were trained on."""
    source = Checkpoint.load(checkpoint_path)
    source_options, weights = source.recipe.backbone, source.method.backbone.state_dict()
    if source_options.name == options.name and source_options.width < options.width:
        weights = widen_state_dict(weights, method.backbone.state_dict())
    message = f"{checkpoint_path} holds {source_options.name} of width {source_options.width}, not this backbone"
    load_weights(method.backbone, weights, message)
    return source.metadata.trained_on
