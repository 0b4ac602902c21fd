"""Runs the reward functions, tools and interactions of verl and VerlTool unedited, and imports their launch scripts.

Neither framework need be installed. The core never imports this package: it reaches it through entry points.
"""
