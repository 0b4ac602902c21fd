"""`strop export`."""

from pathlib import Path

from strop.cli.options import Step


def export(run: Path, folder: Path, step: Step = None) -> None:
    """Write a run's checkpoint as a plain Hugging Face model folder."""
    from strop.runs import checkpoints
    from strop.runs.folder import RunFolder

    checkpoint = checkpoints.choose(RunFolder(run), step)
    from strop.runs.export import export

    export(checkpoint, folder)
    print(f"Exported step {checkpoint.step} of {run} to {folder}, and verified it by reloading.")
