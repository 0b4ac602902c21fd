"""The run folder: metrics, episodes, checkpoints and export."""
