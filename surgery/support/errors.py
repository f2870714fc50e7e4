"""The error that every package raises for input it will not work on."""


class SurgeryError(Exception):
    """A refusal. Its message is one or two sentences for the user: what was refused, why, and what would work."""
