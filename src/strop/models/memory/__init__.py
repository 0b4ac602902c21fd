"""The memory model, and two ways of saving main memory on a CPU.

Start with `budget.py`, which divides a device (`cards.py`) between the KV cache and training, from a model's sizes
(`footprint.py`). `activations.py` and `slabs.py` belong to the CPU's training path.
"""
