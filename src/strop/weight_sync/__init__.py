"""Weight sync: carrying each new version of the policy's weights from the learner to the sampler's replicas.

`interface.py` defines the two ends and the transport between them, `transports/` has the transports, and `sync.py`
joins one to the check in `verification.py`. An embedded sampler in the learner's own process needs none of this: it
reads the learner's tensors, and only drops its KV cache when they change.
"""
