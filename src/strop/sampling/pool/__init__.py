"""A pool of replicas."""
