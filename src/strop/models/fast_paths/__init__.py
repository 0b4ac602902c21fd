"""Fast paths: optional kernels, compilation and CUDA graphs, each checked against the plain path before it is used.

Start with `switches.py`, which names the paths and turns off one that fails. `selection.py` picks those that suit a
model, and `trials.py` checks them on this machine. `compiling.py` wraps torch.compile, and `linear.py` and
`cpu_kernels.py` are the CPU's paths. The GPU's are in `models/attention/` and `sampling/embedded/cuda_graphs.py`.
"""
