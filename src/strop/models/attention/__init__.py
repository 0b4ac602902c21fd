"""Attention over a tree of tokens: `blocks` runs anywhere, and on a GPU `flex` trains and `paged` decodes."""
