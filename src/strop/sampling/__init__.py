"""Sampling: the samplers that generate and score tokens for rollouts.

Start with `sampler.py`, which has the `Sampler` interface and the recipe's `sampler` section. `embedded/` is strop's
own inference engine, `servers/` drives vLLM and SGLang, and `pool/` makes one sampler of many replicas of either kind.
All of them match stop strings with `stop_strings.py`.
"""
