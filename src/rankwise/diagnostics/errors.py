"""The exception that both the launcher and its child processes raise."""

from ..errors import RankwiseError


class CheckError(RankwiseError):
    """The check could not run."""
