"""Runs on a Ray cluster. Ray only places and supervises processes, and no other package imports it.

Start at `launcher.py`. `connection.py` places workers, and `worker.py` is the actor that each of them is.
"""
