"""Exclusion of rankwise's bookkeeping from torch.compile."""

import sys
from collections.abc import Callable
from functools import wraps

from torch._compile import _disable_dynamo


def exclude_from_compilation[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make a compiled caller run `function` eagerly. torch.compiler.disable would take seconds to import Dynamo."""
    disabled_function = _disable_dynamo(function)  # Imports Dynamo at its first call.

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled_function if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call_function
