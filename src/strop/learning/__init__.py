"""The Learner seam, tree packing and the one-device learner."""
