"""Algorithms: an advantage estimator and a policy loss, each of which declares what it needs of a run.

RL, distillation and supervised training differ only in what is here.

- `advantages/` turns rewards into advantages, and `losses/` turns advantages into a loss for each token.
- `objective.py` adds the other terms (KL, entropy, distillation, importance sampling) and aggregates the loss.
- `settings.py` is the recipe's `algorithm`. Its `needs` is all that the rest of strop knows of an algorithm.

Checking a recipe reads the declarations, and must not wait for torch. So `advantages/`, `losses/` and the modules that
they use import torch inside the functions that call it.
"""
