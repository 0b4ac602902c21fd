"""Credit and losses, as plain functions. RL, distillation and supervised training differ only in these."""
