"""Synthetic scenes as the frozen backbone's features, which are computed once for all epochs."""

import os
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from edgefsl.datasets.synthetic.scenes import Domain, SyntheticScene
from edgefsl.datasets.synthetic.sprites import Assets
from edgefsl.detection.grid import STRIDE, CellTargets, build_targets
from edgefsl.networks.backbones.pretrained import PretrainedBackbone
from edgefsl.progress import ProgressTracker

SCENES_PER_DOMAIN = 8
_GPU_DOMAINS_PER_BATCH = 8


def stack_targets(targets: list[CellTargets]) -> Tensor:
    """Return (scenes, cells, 7): the objectness, the encoded box, its weight and the cell count."""
    return torch.from_numpy(np.array([np.column_stack(list(vars(scene).values())) for scene in targets], np.float32))


class _DomainDataset(Dataset):
    def __init__(self, assets: Assets, size: int, seeds: list[list[int]]) -> None:
        self.assets, self.size, self.seeds = assets, size, seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> list[SyntheticScene]:
        domain = Domain(self.assets, self.size, np.random.default_rng(self.seeds[index]))
        return [domain.render_scene() for _ in range(SCENES_PER_DOMAIN)]


def _collate_domains(domains: list[list[SyntheticScene]]) -> tuple[Tensor, Tensor, list[tuple[np.ndarray, np.ndarray]]]:
    scenes = [scene for domain in domains for scene in domain]
    side = len(scenes[0].image) // STRIDE
    targets = stack_targets([build_targets(scene.boxes, (side, side)) for scene in scenes]).half()
    return (
        torch.from_numpy(np.stack([scene.image for scene in scenes])),
        targets,
        [(scene.boxes, scene.is_target) for scene in scenes],
    )


def _limit_worker_threads(worker_id: int) -> None:
    cv2.setNumThreads(0)


@dataclass(frozen=True)
class SceneCache:
    """The scenes of one domain are consecutive."""

    stages: list[Tensor]  # float16 (scenes, H, W, C) at strides 8, 16 and 32
    targets: Tensor  # float16 (scenes, cells, 7) for all objects; see `stack_targets`
    objects: list[tuple[np.ndarray, np.ndarray]]  # each scene's `boxes` and `is_target`

    @classmethod
    @torch.no_grad()
    def render_scenes(
        cls, assets: Assets, size: int, seeds: list[list[int]], backbone: PretrainedBackbone, track: ProgressTracker
    ) -> "SceneCache":
        """Render one domain for each of `seeds`. Beside a GPU, the CPU's cores render in parallel."""
        device = backbone.mean.device
        has_gpu = device.type == "cuda"
        loader = DataLoader(
            _DomainDataset(assets, size, seeds),
            batch_size=_GPU_DOMAINS_PER_BATCH if has_gpu else 1,
            num_workers=(os.cpu_count() or 1) - 1 if has_gpu else 0,
            collate_fn=_collate_domains,
            worker_init_fn=_limit_worker_threads,
        )
        buffers: list[Tensor] = []
        objects: list[tuple[np.ndarray, np.ndarray]] = []
        for _, (images, targets, scene_objects) in zip(
            track(range(len(loader)), "Rendering scenes"), loader, strict=True
        ):
            parts = [
                *(stage.permute(0, 2, 3, 1) for stage in backbone.eval().forward_stages(images.to(device))),
                targets,
            ]
            buffers = buffers or [
                torch.empty(len(seeds) * SCENES_PER_DOMAIN, *part.shape[1:], dtype=torch.float16, device=device)
                for part in parts
            ]
            for buffer, part in zip(buffers, parts, strict=True):
                buffer[len(objects) : len(objects) + len(part)] = part
            objects += scene_objects
        return cls(buffers[:-1], buffers[-1], objects)

    @property
    def domain_count(self) -> int:
        return len(self.objects) // SCENES_PER_DOMAIN

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self.stages[0].shape[1], self.stages[0].shape[2]

    def get_domain_indices(self, domain_index: int) -> np.ndarray:
        return domain_index * SCENES_PER_DOMAIN + np.arange(SCENES_PER_DOMAIN)

    def get_stages(self, indices: Tensor) -> list[Tensor]:
        """Return the head's input for the scenes `indices`: float32 (B, C, H, W)."""
        return [stage[indices].float().permute(0, 3, 1, 2) for stage in self.stages]
