"""Attention over a token tree, in which each token attends to its own ancestors only.

Start with `layout.py`, which defines a `Branch` of the tree and the `Layout` that every file here implements.
`blocks.py` runs on any device, with `in_place.py` for decoding on a CPU and `hybrid.py` for linear attention. On a GPU,
`flex.py` trains, `prefill.py` prefills, and `paged.py` decodes with the Triton code in `kernels.py`. `context.py` adds
context parallelism to a layout.
"""
