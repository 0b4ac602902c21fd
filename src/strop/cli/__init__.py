"""The command line, with one module for each command.

A command imports torch, transformers and the like inside its function, so that `strop --help` answers at once.
"""
