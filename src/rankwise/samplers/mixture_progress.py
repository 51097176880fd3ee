"""How far each source of a mixture was consumed, and how a mixture with other settings continues from there.

A progress record is plain data in a saved state. It has the keys of `MixtureSampler.describe_settings`, and:

    position   a position in the mixture's stream
    consumed   each source's sample count at that position
    budget     under a TokenBatchSampler: its length count and its checksum
    window     under a TokenBatchSampler: [*WindowBounds, start counts] of the window that ends at that position
    carried    the same for its CarriedWindow
"""

from collections.abc import Sequence
from typing import Any

from ..errors import StateMismatchError
from ..index_stream import WindowBounds
from ..rng.epoch_seed import EpochSeed
from .mixture import MixtureSampler
from .token_batch import CarriedWindow, TokenBatchSampler

type Progress = dict[str, Any]

SCHEDULE_ADVICE = "To change the weights from here on, pass a schedule: weights={0: old, samples_so_far: new}"


def find_mixture(sampler: Any) -> MixtureSampler | None:
    """Return the mixture that `sampler` is, or that it batches."""
    mixture = sampler.sampler if type(sampler) is TokenBatchSampler else sampler
    return mixture if type(mixture) is MixtureSampler else None


def record_progress(
    sampler: Any, epoch_seed: EpochSeed, position: int, windows: Sequence[WindowBounds] = ()
) -> Progress | None:
    """Return the record for `position` of the stream that has `windows`, or None if nothing was consumed."""
    mixture = find_mixture(sampler)
    if mixture is None:
        return None
    batching: Progress = {}
    if position and mixture is not sampler:
        windows, carried = list(windows), sampler.carried_window  # Atomic, since a prefetch thread may add windows.
        bounds = next((bounds for bounds in reversed(windows) if bounds.first_batch_position < position), windows[0])
        position = bounds.source_stop
        batching["budget"] = [len(sampler.lengths), sampler.budget.checksum]
        batching["window"] = [*bounds, mixture.count_consumed_samples(epoch_seed, bounds.source_start)]
        if carried and carried.epoch_seed == epoch_seed:
            batching["carried"] = [*carried.bounds, carried.start_counts]
            batching["window"] = batching["carried" if bounds == carried.bounds else "window"]
    counts = mixture.count_consumed_samples(epoch_seed, position)
    if not position and not any(counts):
        return None
    return {
        **mixture.describe_settings(epoch_seed.epoch, position),
        "position": position,
        "consumed": counts,
        **batching,
    }


def resume_sampler(sampler: Any, progress: Progress, epoch_seed: EpochSeed) -> Any:
    """Return a copy of `sampler` that continues from `progress`, which has the sampler's settings."""
    mixture = find_mixture(sampler)
    assert mixture is not None
    resumed_mixture = mixture.copy_with_consumed_counts(epoch_seed, progress["position"], progress["consumed"])
    if mixture is sampler:
        return resumed_mixture
    carried = None
    if "carried" in progress:
        bounds, start_counts = WindowBounds(*progress["carried"][:-1]), progress["carried"][-1]
        stop_counts = resumed_mixture.count_consumed_samples(epoch_seed, bounds.source_stop)[: len(start_counts)]
        indices = resumed_mixture.compute_indices_between(epoch_seed, start_counts, stop_counts)
        carried = CarriedWindow(epoch_seed, bounds, start_counts, indices)
    return sampler.copy_with_sampler(resumed_mixture, carried)


def restart_sampler(sampler: Any, epoch_seed: EpochSeed) -> Any:
    """Return the sampler for an iteration from position 0. The batches before a carried window are not known."""
    carried = sampler.carried_window if type(sampler) is TokenBatchSampler else None
    return sampler.copy_with_sampler(sampler.sampler, None) if carried and carried.epoch_seed == epoch_seed else sampler


def adapt_progress(sampler: Any, saved: Progress, epoch_seed: EpochSeed, position: int, *, strict: bool) -> Progress:
    """Return `saved`, which is from a state at `position`, for the settings of `sampler`. Raise if it does not fit."""
    mixture = find_mixture(sampler)
    if mixture is None:
        raise _create_error(f"the state is that of a mixture, but this {type(sampler).__name__} has none")
    settings = mixture.describe_settings(epoch_seed.epoch, saved["position"])
    if settings["settings"] == saved["settings"]:
        return saved
    changed_names = [name for name in ("sizes", "num_samples", "run", "past_weights") if settings[name] != saved[name]]
    if not position and "sizes" not in changed_names and saved["num_samples"]:
        is_same_start = settings["num_samples"] and mixture.count_consumed_samples(epoch_seed, 0) == saved["consumed"]
        changed_names = [] if is_same_start else changed_names
    if changed_names:
        _validate_epoch_settings(saved, settings, epoch_seed.epoch)
    counts = _map_counts(saved, settings["sizes"], is_mid_epoch=position > 0)
    if position and not saved["position"]:
        raise _create_error("within an epoch they can change only under layout='interleaved', with no shuffle=True")
    if "budget" in saved and sampler.budget.compute_checksum(saved["budget"][0]) != saved["budget"][1]:
        raise _create_error("within an epoch, TokenBatchSampler must keep its options and the lengths that it had")
    if strict and changed_names:
        raise StateMismatchError(
            "the mixture would repeat or skip samples, because its settings differ from those of the "
            f"{epoch_seed.epoch * (saved['num_samples'] or 0) + saved['position']:,} samples so far. Pass "
            f"strict_resume=False to rankwise.DataLoader to continue each source where it stopped. {SCHEDULE_ADVICE}"
        )
    progress = {**saved, **settings, "consumed": counts}
    if "window" in saved:
        progress |= {"carried": saved["window"], "budget": [len(sampler.lengths), sampler.budget.checksum]}
    return progress


def _validate_epoch_settings(saved: Progress, settings: Progress, epoch: int) -> None:
    saved_length, length = saved["num_samples"], settings["num_samples"]
    if saved["run"] != settings["run"]:
        raise _create_error(f"it was saved with run={saved['run']}, but here run={settings['run']}")
    moves_schedule = epoch > 0 and settings["has_schedule"]  # Its positions count whole epochs as `num_samples`.
    if saved_length != length and (None in (saved_length, length) or length < saved["position"] or moves_schedule):
        raise _create_error(
            f"it was saved with num_samples={saved_length or 'math.inf'}, but here num_samples={length or 'math.inf'}"
        )


def _map_counts(saved: Progress, sizes: list[int], *, is_mid_epoch: bool) -> list[int]:
    """Return each source's consumed count. Between epochs, a source that is unread or exhausted may be resized."""
    if len(sizes) < len(saved["sizes"]):
        raise _create_error(
            f"it was saved with {len(saved['sizes'])} sources, but here are {len(sizes)}. To stop sampling from a "
            "source, set its weight to 0"
        )
    counts = [0] * len(sizes)
    for source, (saved_size, size, count) in enumerate(zip(saved["sizes"], sizes, saved["consumed"], strict=False)):
        repetition_count, offset = divmod(count, saved_size or 1)
        if size != saved_size and (offset or is_mid_epoch):
            raise _create_error(
                f"source {source} had {saved_size:,} samples, of which {offset:,} were consumed since its last "
                f"shuffle, but here it has {size:,}. Append new data as another source"
            )
        counts[source] = repetition_count * size + offset
    return counts


def _create_error(reason: str) -> StateMismatchError:
    return StateMismatchError(
        f"the mixture cannot resume with these settings: {reason}. Restore the saved settings, or omit the state."
    )
