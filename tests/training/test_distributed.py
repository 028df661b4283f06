"""Two real processes under torchrun. This file is also the script that they run."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from training.toy import build_tiny_recipe, run_first_episodic_step

from edgefsl.training.devices import DistributedContext, join_process_group
from edgefsl.training.pipeline import train_method
from edgefsl.training.trainer import TrainingContext

CPU = torch.device("cpu")


def compute_first_gradients(image_directory, distributed):
    stage = run_first_episodic_step(build_tiny_recipe("maml", image_directory, episodes__clip=1e9), distributed)
    return torch.cat([weight.grad.flatten() for weight in stage.parameters()])


class UnsynchronizedContext(DistributedContext):
    def average_tensors(self, tensors):
        pass


def run_worker(image_directory, directory):
    def train_weights(name, report=lambda _: None):
        context = TrainingContext(CPU, distributed, report=report)
        checkpoint = train_method(
            build_tiny_recipe("proto-graph", image_directory), directory / f"{name}.safetensors", context
        )
        return torch.cat([tensor.flatten().float() for tensor in checkpoint.method.state_dict().values()])

    def interrupt_pretraining(line):
        if line.startswith("pretrain 2"):
            raise InterruptedError

    with join_process_group(CPU) as distributed:
        results = {
            "averaged": compute_first_gradients(image_directory, distributed),
            "local": compute_first_gradients(image_directory, UnsynchronizedContext(distributed.rank)),
            "uninterrupted": train_weights("uninterrupted"),
        }
        try:
            train_weights("resumed", interrupt_pretraining)
        except InterruptedError:
            torch.distributed.barrier()
            results["resumed"] = train_weights("resumed")
        save_file(results, directory / f"rank{distributed.rank}")


def test_two_processes_share_gradients_agree_and_resume(image_directory, tmp_path):
    tests_directory = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests_directory), str(tests_directory.parent)])}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", __file__, image_directory, tmp_path], env=environment, check=True, timeout=300
    )
    first, second = load_file(tmp_path / "rank0"), load_file(tmp_path / "rank1")
    assert not torch.allclose(first["local"], second["local"])
    torch.testing.assert_close(first["averaged"], (first["local"] + second["local"]) / 2)
    assert torch.equal(first["uninterrupted"], second["uninterrupted"])
    assert torch.equal(first["uninterrupted"], first["resumed"])


if __name__ == "__main__":
    run_worker(Path(sys.argv[1]), Path(sys.argv[2]))
