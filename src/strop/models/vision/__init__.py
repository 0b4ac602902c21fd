"""Images for vision-language models.

Start with `processor.py`, which turns an image into tokens and pixels. `tower.py` encodes the pixels, and puts the
features into a forward pass.
"""
