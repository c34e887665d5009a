"""The table that `freeze_last_steps` prints."""

from milepost.notices import write_out
from milepost.run.directory import Run
from milepost.run.locate import choose
from milepost.state.losses import per_example_losses
from milepost.state.proof import CheckpointLoader
from milepost.train.state import TaskState


def print_loss_table(run: Run, state: TaskState, seed: int) -> None:
    """Each frozen example's loss on the live model, and on the last checkpoint as evaluation loads it."""
    loader = CheckpointLoader(state.task, state.device, seed, state.model)
    loader.load(choose(run, "latest"), "raw", with_probe=False)
    columns = ("step", "example", "train mode", "training", "evaluation", "difference")
    lines, worst, counts = ["".join(f"{column:>14}" for column in columns)], 0.0, dict[int, int]()
    for step, piece, in_train_mode, live in state.dry_runs.frozen:
        with loader.bound():
            loaded = per_example_losses(state.task, loader.model, piece, state.device, test_mode=True)
        for noisy, ours, theirs in zip(in_train_mode, live, loaded, strict=True):
            counts[step] = example = counts.get(step, -1) + 1
            worst = max(worst, abs(ours - theirs))
            lines.append(f"{step:14}{example:14}{noisy:14.7g}{ours:14.7g}{theirs:14.7g}{abs(ours - theirs):14.3g}")
    lines.append(f"largest difference between training and evaluation, both in test mode: {worst:.3g}")
    write_out("\n".join(lines))
