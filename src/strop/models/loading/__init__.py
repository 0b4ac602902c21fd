"""Reading and writing Hugging Face model folders.

Start with `files.py`, which loads configurations, tokenizers and weights. `self_check.py` then decides how a loaded
model can be run, and `writing.py` saves one.
"""
