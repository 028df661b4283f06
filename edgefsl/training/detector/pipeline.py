"""From a detector recipe to a trained proposal network."""

import hashlib
from pathlib import Path

import torch

from edgefsl.datasets.synthetic.scenes import load_assets
from edgefsl.networks.proposal import ProposalModel
from edgefsl.training.detector.recipe import DetectorRecipe
from edgefsl.training.detector.scene_cache import SceneCache
from edgefsl.training.detector.stages import EpisodeStage, SceneStage
from edgefsl.training.devices import move_to_device
from edgefsl.training.trainer import Trainer, TrainingContext


def train_detector(
    recipe: DetectorRecipe, resume_path: Path, context: TrainingContext, restart: bool = False
) -> ProposalModel:
    """Train the network's head. The caller deletes `resume_path` after it has saved the result."""
    assets, digest = load_assets(Path(recipe.data)), hashlib.sha256()
    for image in (*assets.cutouts, *assets.photos):
        digest.update(image.tobytes())
    history = context.create_history(recipe.strip_directories(), digest.hexdigest())
    trainer = Trainer(context, history, resume_path, restart)
    torch.manual_seed(recipe.seed)
    network = ProposalModel()
    move_to_device(network, context.device)
    caches = [
        SceneCache.render_scenes(
            assets,
            recipe.size,
            [[recipe.seed, split, index] for index in range(count)],
            network.features,
            context.track,
        )
        for split, count in enumerate((recipe.domains, recipe.validation_domains))
    ]
    trainer.run_stages([SceneStage(network.head, caches, recipe), EpisodeStage(network.head, caches, recipe)])
    return network.cpu().eval()
