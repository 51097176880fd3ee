"""The public Trainer class, which validates its arguments and combines the mixins of this package."""

from collections.abc import Iterable
from typing import Any

from ..adapter_api import get_reported_length, require_supported_version
from .evaluation import EvaluationMixin
from .loaders import LoaderMixin
from .resume import ResumeMixin
from .training_padding import TrainingPaddingMixin


class Trainer(LoaderMixin, EvaluationMixin, TrainingPaddingMixin, ResumeMixin):
    """A transformers.Trainer that accepts a single-process `sampler` or `batch_sampler` for the training data.

    `loader_options` and `eval_loader_options` hold keyword arguments of rankwise.DataLoader. To extend another trainer,
    list this class first among the base classes. The loader that the other trainer builds is then distributed with its
    batching unchanged.
    """

    def __init__(
        self,
        *args: Any,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        loader_options: dict[str, Any] | None = None,
        eval_loader_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require_supported_version("transformers")
        if sampler is not None and batch_sampler is not None:
            raise ValueError("sampler and batch_sampler are mutually exclusive, but both were passed. Pass only one.")
        super().__init__(*args, **kwargs)
        samplers = {"sampler": sampler, "batch_sampler": batch_sampler}
        self._train_loader_options = {name: value for name, value in samplers.items() if value is not None}
        self._train_loader_options |= loader_options or {}
        self._eval_loader_options = dict(eval_loader_options or {})
        self._require_adjustable_batch_size()
        self._require_unchanged_rows(kwargs.get("train_dataset", next(filter(_is_map_style_dataset, args), None)))

    def _require_adjustable_batch_size(self) -> None:
        names = sorted(self._train_loader_options.keys() & {"batch_sampler", "batch_size"})
        if self.args.auto_find_batch_size and names:
            raise ValueError(
                f"auto_find_batch_size=True retries with a smaller per_device_train_batch_size, but {names[0]}= "
                "determines the batches, so every try would be the same. Pass only one of them."
            )

    def _require_unchanged_rows(self, passed_dataset: Any) -> None:
        """TRL's trainers replace the dataset with a copy that they may have shuffled, packed or filtered."""
        names = sorted(self._train_loader_options.keys() & {"sampler", "batch_sampler", "cost"})
        if not names or passed_dataset is None or passed_dataset is self.train_dataset:
            return
        passed_size, size = get_reported_length(passed_dataset), get_reported_length(self.train_dataset)
        if flags := [name for name in ("shuffle_dataset", "packing") if getattr(self.args, name, False)]:
            change, advice = f"{flags[0]}=True has rearranged them", f"Set {flags[0]}=False"
        elif passed_size != size:
            change, advice = f"the trainer has turned {passed_size} rows into {size}", "Preprocess train_dataset first"
        else:
            return
        raise ValueError(
            f"{names[0]}= refers to the rows of the train_dataset that was passed, but {change}, so its indices would "
            f"select other samples. {advice}."
        )


def _is_map_style_dataset(value: Any) -> bool:
    """A model may be a name or a Sequential, and a tokenizer is callable."""
    return hasattr(value, "__getitem__") and not isinstance(value, str) and not callable(value)
