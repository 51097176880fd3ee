"""read_results and ResultReader return what was written, or raise.

`python tests/results/test_result_format.py DIRECTORY` writes the job that is pinned in tests/data/saved_results.
"""

import enum
import json
import pickle
import shutil
import sys
from collections import OrderedDict, namedtuple
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.processes import TESTS_DIRECTORY, run_command

from rankwise import DataLoader, RankwiseError, ResultReader, ResultWriter, read_results
from rankwise.results.position_ranges import find_ranges, merge_ranges, split_missing_ranges
from rankwise.results.row_encoding import decode_value, encode_value

Pair = namedtuple("Pair", "left right")
PINNED_DIRECTORY = TESTS_DIRECTORY / "data" / "saved_results" / "format1"
PINNED_STREAM = [7, 2, 9, 0, 4, 4, 8, 1, 6, 3]


def build_row(index):
    return {
        "scalars": [None, True, index, 2**70 + index, index / 4, complex(index, 1), "é\udc80", b"\0", Path("a/b")],
        (index, "key"): (Pair({index}, frozenset([index])), ()),
        "ragged": torch.arange(index).bfloat16(),
        "numpy": [np.float32(index), np.str_("a"), np.ones((index, 2), np.uint16), np.array([{}, index], object)],
    }


def build_results(indices):
    batch = torch.tensor(indices)
    return {
        "embedding": torch.stack([batch, -batch], dim=1).bfloat16().requires_grad_(),
        0: (batch % 2 == 0, Pair(batch.to(torch.complex128), batch.numpy().astype(np.uint32)[:, None])),
        "array": batch.numpy() / 2,
        "strings": np.array([["a" * index, "b"] for index in indices]),
        "dates": np.array(indices, "datetime64[D]"),
        "empty": torch.zeros(len(indices), 0),
        "rows": list(map(build_row, indices)),
    }


def assert_identical(actual, expected):
    assert type(actual).__name__ == type(expected).__name__
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected.detach(), rtol=0, atol=0)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=expected.dtype.kind != "U")
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
        for actual_member, expected_member in zip(actual, expected, strict=True):
            assert_identical(actual_member, expected_member)
    else:
        assert actual == expected


def write_job(directory, step_limit=None):
    """Return the number of batches that were missing."""
    loader = DataLoader([f"{index}.png" for index in range(10)], 3, sampler=PINNED_STREAM)
    with ResultWriter(loader, directory, commit_interval_seconds=0) as writer:
        for _ in islice(writer, step_limit):
            writer.write(build_results(loader.indices))
        return len(writer)


@pytest.fixture
def directory(tmp_path):
    return Path(shutil.copytree(PINNED_DIRECTORY, tmp_path / "results"))


def test_written_results_of_every_type_are_read_back(tmp_path):
    write_job(tmp_path)
    assert_identical(read_results(tmp_path), build_results(PINNED_STREAM))
    assert_identical(pickle.loads(pickle.dumps(read_results(tmp_path))), build_results(PINNED_STREAM))


def test_pinned_directory_loads_and_resumes(directory):
    assert_identical(read_results(directory), build_results(PINNED_STREAM))
    sorted(directory.glob("*.safetensors"))[1].unlink()
    assert write_job(directory) == 1
    assert_identical(read_results(directory, order="dataset"), build_results(sorted(PINNED_STREAM)))


def test_reader_returns_any_rows():
    reader, indices = ResultReader(PINNED_DIRECTORY, order="dataset"), sorted(PINNED_STREAM)
    assert (len(reader), reader.indices.tolist(), reader.failed_indices.tolist()) == (10, indices, [])
    assert_identical(list(reader.iter_batches(6)), [build_results(indices[:6]), build_results(indices[6:])])
    for rows in ([9, 0, 9], np.array([9, 0, 9]), torch.tensor([9, 0, 9])):
        assert_identical(reader[rows], build_results([9, 0, 9]))
    assert reader[:0]["embedding"].shape == (0, 2)
    with pytest.raises(TypeError, match="iter_batches"):
        reader[0]


def test_files_can_be_read_with_safetensors_alone():
    tensors = load_file(min(PINNED_DIRECTORY.glob("*.safetensors")))
    assert tensors["positions"].tolist() == [0, 1, 2]
    assert tensors["indices"].tolist() == tensors["result['embedding']"][:, 0].tolist() == PINNED_STREAM[:3]


def test_collated_batches_with_string_keys_are_written_as_columns(tmp_path):
    dataset = {key: (len(key), key) for key in ("a", "bb", "ccc")}
    with ResultWriter(DataLoader(dataset, 2, sampler=["ccc", "a", "bb"]), tmp_path) as writer:
        for batch in writer:
            writer.write(batch)
    assert_identical(read_results(tmp_path), [torch.tensor([3, 1, 2]), ["ccc", "a", "bb"]])
    assert ResultReader(tmp_path).indices is None
    with pytest.raises(ValueError, match="needs integer indices"):
        read_results(tmp_path, order="dataset")


def test_empty_job_has_no_results(tmp_path):
    with ResultWriter(DataLoader([]), tmp_path) as writer:
        assert list(writer) == []
    assert read_results(tmp_path) == []


def test_subclasses_in_rows_become_their_base_types():
    label, level = enum.Enum("Label", {"CAT": "cat"}, type=str), enum.IntEnum("Level", "LOW")
    assert_identical(decode_value(encode_value(OrderedDict(a=label.CAT, b=level.LOW))), {"a": "cat", "b": 1})
    for array in (np.array(["a", "bc"], "T"), np.ones(2, [("x", "f4"), ("y", "U3")]), np.array(3), np.array([""])):
        assert_identical(decode_value(encode_value(array)), array)


@pytest.mark.parametrize("stride", [61, pytest.param(17, marks=pytest.mark.slow)])
def test_changed_byte_raises_or_has_no_effect(stride, directory):
    for path in (directory / "rankwise-results.json", max(directory.glob("*.safetensors"))):
        data, error_count = path.read_bytes(), 0
        for offset in range(0, len(data), stride):
            path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
            try:
                results = read_results(directory)
            except RankwiseError as error:
                assert path.name in str(error)
                error_count += 1
            else:
                assert_identical(results, build_results(PINNED_STREAM))
        assert error_count > 0.9 * len(data) / stride
        path.write_bytes(data)


@pytest.mark.parametrize("size", [0, 100, -1])
def test_truncated_file_raises_for_reader_and_writer(size, directory):
    path = min(directory.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:size])
    for function in (read_results, write_job):
        with pytest.raises(RankwiseError, match=f"{path.name} is damaged .* Delete it"):
            function(directory)


def test_missing_files_raise(directory):
    max(directory.glob("*.safetensors")).unlink()
    with pytest.raises(RankwiseError, match="incomplete: 1 of 10 samples have no result, at positions 9 of"):
        read_results(directory)
    with pytest.raises(RankwiseError, match="no ResultWriter has started there"):
        read_results(directory / "missing")
    (directory / "rankwise-results.json").unlink()
    for function in (read_results, write_job):
        with pytest.raises(RankwiseError, match=r"but no rankwise-results\.json"):
            function(directory)


def test_file_of_another_job_raises(directory, tmp_path):
    with ResultWriter(DataLoader(range(10), 10), tmp_path / "other") as writer:
        writer.write(next(iter(writer)))
    shutil.copy(next((tmp_path / "other").glob("*.safetensors")), directory)
    with pytest.raises(RankwiseError, match="was written by another job"):
        read_results(directory)


def test_later_format_asks_for_upgrade(directory):
    (directory / "rankwise-results.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(RankwiseError, match=r"has format 2, .* upgrade rankwise"):
        read_results(directory)


@settings(max_examples=60)
@given(st.lists(st.sets(st.integers(0, 20))), st.sets(st.integers(0, 21), min_size=2))
def test_missing_ranges_match_set_model(position_sets, boundaries):
    committed_ranges = merge_ranges(find_ranges(np.array(list(each), np.int64)) for each in position_sets)
    ranges = [range(*pair) for pair in split_missing_ranges(np.array(sorted(boundaries)), committed_ranges)]
    missing = set(range(min(boundaries), max(boundaries))).difference(*position_sets)
    assert [position for each in ranges for position in each] == sorted(missing)
    assert {each.start for each in ranges} == {
        each for each in missing if each in boundaries or each - 1 not in missing
    }


@pytest.mark.slow
def test_loader_and_gather_do_not_import_storage_libraries():
    script = (
        "import sys, rankwise; loader = rankwise.DataLoader(range(4)); loader.gather(list(loader));"
        "print([name for name in ('safetensors', 'msgpack') if name in sys.modules])"
    )
    assert run_command([sys.executable, "-c", script]).strip() == "[]"


if __name__ == "__main__":
    write_job(sys.argv[1])
