"""Evaluation apart from training: `strop eval` and `strop rescore`."""
