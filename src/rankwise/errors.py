"""The exceptions that rankwise raises. Invalid arguments raise ValueError or TypeError instead."""


class RankwiseError(RuntimeError):
    """Continuing would lose data, repeat data or hang."""


class RanksDisagreeError(RankwiseError):
    """Two ranks have different index streams."""


class StateMismatchError(RankwiseError):
    """A saved state is corrupt, or does not match the loader or sampler that it is loaded into."""


class ResultsError(RankwiseError, ValueError):
    """The results that were passed to `gather` or to a ResultWriter do not match the batches."""

    has_padding = False  # Whether those batches contain padding on any rank.
