"""Learning curves: the training loss and validation accuracy of every stage."""

from pathlib import Path

from matplotlib.figure import Figure

from edgefsl.filesystem import write_atomically
from edgefsl.training.checkpoint import TrainingHistory
from edgefsl.training.recipe import Recipe


def plot_learning_curves(history: TrainingHistory[Recipe], path: Path) -> None:
    stages = list(dict.fromkeys(record.stage for record in history.validations))
    figure = Figure(figsize=(5.5 * len(stages), 5.5), layout="constrained")
    figure.suptitle(f"{history.recipe.method.name} on {history.recipe.data.path}", parse_math=False)
    for stage, (loss_axes, accuracy_axes) in zip(
        stages, figure.subplots(2, len(stages), sharex="col", squeeze=False).T, strict=True
    ):
        records = [record for record in history.validations if record.stage == stage]
        best = history.get_best_validation(stage)
        loss_axes.plot([record.step for record in records], [record.loss for record in records], ".-")
        loss_axes.set(title=stage, ylabel="training loss")
        accuracy_axes.plot([record.step for record in records], [record.accuracy for record in records], ".-")
        accuracy_axes.plot(best.step, best.accuracy, "o", label=f"kept: {best.accuracy:.1f}%")
        accuracy_axes.set(xlabel="step", ylabel="validation accuracy (%)")
        accuracy_axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
