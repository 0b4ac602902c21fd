"""Learners on other teams' packages. The core finds them by entry point, and imports none."""
