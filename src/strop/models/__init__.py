"""Loading transformers' models, and the attention and output head that sampler and learner share."""
