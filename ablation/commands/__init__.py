"""A module for each command: its flags, its Python function, and how its results look at the terminal.

Each imports what is heavy inside its functions, so that `--help` is instant.
"""
