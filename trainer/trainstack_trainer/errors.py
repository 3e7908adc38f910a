"""Failures that the user can mend."""


class TrainerError(Exception):
    """Shown as one line, without a traceback, so the message must say what is wrong and what to do."""
