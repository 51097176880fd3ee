"""Construction of a Layout from the `layout` and `cost` arguments."""

from typing import Any

from ..utils.validation import to_number_array, validate_choice
from .balanced import Balanced, Cost
from .contiguous import Contiguous
from .interleaved import Interleaved
from .layout import Layout
from .node_local import NodeLocal

DEFAULT_LAYOUT = Interleaved()
_LAYOUTS_WITHOUT_COST = {layout.name: layout for layout in (DEFAULT_LAYOUT, Contiguous(), NodeLocal())}


def create_layout(name: Any, cost: Any, sampler: Any, dataset_size: int | None = None) -> Layout:
    validate_choice("layout", name, (*_LAYOUTS_WITHOUT_COST, Balanced.name))
    if isinstance(cost, str):
        validate_choice("cost, if it is a string,", cost, ("attention",))
        name = Balanced.name if name == DEFAULT_LAYOUT.name else name
        cost, dataset_size = _compute_attention_costs(sampler), None  # The loader checks the sampler's lengths.
    if (name == Balanced.name) != (cost is not None):
        raise ValueError(
            f"layout='balanced' and cost= require each other, but got layout={name!r} "
            f"{'without' if cost is None else 'with'} cost. Pass both or neither."
        )
    if cost is None:
        return _LAYOUTS_WITHOUT_COST[name]
    cost = Cost(cost, packed=getattr(sampler, "packed", False) is True)
    if None not in (cost.length_count, dataset_size) and cost.length_count != dataset_size:
        raise ValueError(
            f"cost has {cost.length_count:,} lengths, but the dataset has {dataset_size:,} samples. Pass one length "
            "per sample; for a Subset, pass the lengths at its indices."
        )
    return Balanced(cost)


def _compute_attention_costs(sampler: Any) -> Any:
    """Return the squared length of each sample, since attention takes time quadratic in the length."""
    if not hasattr(sampler, "lengths"):
        raise ValueError(
            f"cost='attention' requires sampler.lengths, but {type(sampler).__name__} has no such attribute. "
            "Pass layout='balanced', cost=lengths**2."
        )
    return to_number_array("lengths", sampler.lengths).astype(float) ** 2
