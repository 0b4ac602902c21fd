"""The Sampler seam and the embedded engine."""
