"""Training episodes per second, beside easyfsl's sampler and loader: ProtoNet on one Conv-4-32, on the CPU.

    python benchmarks/training_speed.py data/mini-imagenet

Both take 5-way 1-shot episodes with 15 queries a class, one a step, with a random crop, colour change and flip, Adam,
and BatchNorm in training mode. The implementations run interleaved; the median rate over the rounds is printed.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import torch
from easyfsl.datasets import EasySet
from easyfsl.methods import PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from torch import nn
from torch.utils.data import DataLoader

from edgefsl.datasets.splits import Dataset
from edgefsl.training.devices import DistributedContext, ImageStore, move_to_device
from edgefsl.training.methods import build_method
from edgefsl.training.optimizer import StageOptimizer
from edgefsl.training.recipe import parse_recipe
from edgefsl.training.stages import EpisodicStage, TrainingData

torch.utils.data.Sampler.__init__ = lambda self, data_source=None: None  # easyfsl passes an argument that torch dropped

ROUND_COUNT, EPISODES_PER_ROUND = 3, 6
SETTINGS = {
    "method.name": "protonet",
    "method.distance": "euclidean",
    "backbone.name": "conv4",
    "backbone.width": 32,
    "episodes.queries": 15,
    "episodes.train_norm": True,
    "augment.crop": 0.08,
    "augment.colour": 0.4,
}


def build_edgefsl_step(data_directory: Path, precision: str) -> Callable[[], object]:
    recipe = parse_recipe({}, None, SETTINGS | {"data.path": str(data_directory), "precision": precision})
    split, cpu = Dataset(data_directory).get_split("train"), torch.device("cpu")
    images = ImageStore(split.load_images(84), cpu)
    stage = EpisodicStage(
        build_method(recipe), recipe, TrainingData(split, images, images, np.empty(0))
    )  # no validation
    move_to_device(stage, cpu)
    optimizer, steps = StageOptimizer(stage, DistributedContext()), count()
    return lambda: optimizer.run_step(next(steps))


def build_easyfsl_step(
    data_directory: Path, worker_count: int, memory_format: torch.memory_format
) -> Callable[[], object]:
    roots = sorted(str(path) for path in (data_directory / "train").iterdir())
    with tempfile.TemporaryDirectory() as temporary_directory:
        specs = Path(temporary_directory) / "specs.json"
        specs.write_text(json.dumps({"class_names": roots, "class_roots": roots}))
        dataset = EasySet(specs, image_size=84, training=True)
    sampler = TaskSampler(dataset, n_way=5, n_shot=1, n_query=15, n_tasks=(ROUND_COUNT + 1) * EPISODES_PER_ROUND)
    tasks = iter(
        DataLoader(dataset, batch_sampler=sampler, num_workers=worker_count, collate_fn=sampler.episodic_collate_fn)
    )
    blocks = build_method(parse_recipe({}, None, SETTINGS | {"data.path": str(data_directory)})).backbone.blocks
    layers = [layer for block in blocks for layer in (block, nn.ReLU())][:-1]
    model = PrototypicalNetworks(nn.Sequential(*layers, nn.Flatten())).to(memory_format=memory_format).train()
    optimizer = torch.optim.Adam(model.parameters())

    def run_step() -> None:
        support, labels, queries, query_labels, _ = next(tasks)
        optimizer.zero_grad()
        model.process_support_set(support, labels)
        nn.functional.cross_entropy(model(queries), query_labels).backward()
        optimizer.step()

    return run_step


def main(data_directory: Path) -> None:
    implementations = {
        "easyfsl, no loader workers": build_easyfsl_step(data_directory, 0, torch.contiguous_format),
        "easyfsl, 2 loader workers": build_easyfsl_step(data_directory, 2, torch.contiguous_format),
        "easyfsl, 2 loader workers, channels last": build_easyfsl_step(data_directory, 2, torch.channels_last),
        "edgefsl, float32": build_edgefsl_step(data_directory, "float32"),
        "edgefsl, bfloat16": build_edgefsl_step(data_directory, "bfloat16"),
    }
    rates: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(ROUND_COUNT + 1):
        for name, run_step in implementations.items():
            start = time.perf_counter()
            for _ in range(EPISODES_PER_ROUND):
                run_step()
            rates[name].append(EPISODES_PER_ROUND / (time.perf_counter() - start))
            time.sleep(0.5)  # let the loader finish prefetching before the next implementation is timed
    for name, round_rates in rates.items():
        print(f"{name}: {statistics.median(round_rates[1:]):.1f} episodes per second")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
