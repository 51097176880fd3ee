"""Third-party loaders and samplers on real ranks. Run with scripts/test-libraries."""

import time
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist
from support.processes import run_on_ranks

import rankwise


def assert_resumes_on_more_ranks(create_loader, get_samples, dataset_size, wrap_loader=iter, is_padded=True):
    """Assert that three steps on two ranks, followed by a resume on three ranks, yield each sample once."""

    def read_first_steps(rank):
        loader, samples = create_loader(), []
        for batch in islice(wrap_loader(loader), 3):
            time.sleep(0.05)  # Let a prefetcher fill its buffer.
            samples += get_samples(batch)
            dist.barrier()
            state = loader.state_dict()
        return samples, state

    def read_remaining_steps(rank, state):
        loader, samples = create_loader(), []
        loader.load_state_dict(state)
        for batch in wrap_loader(loader):
            if not is_padded or loader.mask.any():
                samples += get_samples(batch)
        return samples

    first_shards, states = zip(*run_on_ranks(2, read_first_steps), strict=True)
    remaining_shards = run_on_ranks(3, read_remaining_steps, states[0])
    assert sorted(chain(*first_shards, *remaining_shards)) == list(range(dataset_size))


@pytest.mark.legacy
def test_torch_geometric_loader_resumes_and_gathers_each_graph_once():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    graphs = [Data(x=torch.ones(1 + index % 3, 1), y=torch.tensor([index])) for index in range(50)]

    def create_loader():
        return rankwise.distribute(DataLoader(graphs, batch_size=4, shuffle=True))

    def gather_results(rank):
        loader = create_loader()
        results = [(batch.y, batch.x) for batch in loader]
        node_count = sum(len(x) for _, x in loader.gather(results, per="batch"))
        labels = loader.gather([y for y, _ in results], order="dataset").tolist()
        return isinstance(loader, DataLoader), labels, node_count

    assert_resumes_on_more_ranks(create_loader, lambda batch: batch.y.tolist(), 50)
    assert run_on_ranks(2, gather_results) == [(True, list(range(50)), 99)] * 2


@pytest.mark.legacy
@pytest.mark.parametrize("class_name", ["DataLoader", "ThreadDataLoader"])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_monai_loader_resumes_on_more_ranks(class_name, num_workers):
    import monai.data

    def create_loader():
        dataset = monai.data.Dataset([{"index": index} for index in range(240)])
        options = {"buffer_size": 8} if class_name == "ThreadDataLoader" else {}
        loader = getattr(monai.data, class_name)(
            dataset, batch_size=4, shuffle=True, num_workers=num_workers, **options
        )
        return rankwise.distribute(loader)

    assert_resumes_on_more_ranks(create_loader, lambda batch: batch["index"].tolist(), 240)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_timm_prefetch_loader_resumes_on_more_ranks(is_tracked):
    from timm.data.loader import PrefetchLoader

    def create_loader():
        images = [(torch.zeros(3, 2, 2), index) for index in range(50)]
        return rankwise.DataLoader(images, 2, shuffle=True, tail="pad" if is_tracked else "uneven")

    def wrap_loader(loader):
        prefetcher = PrefetchLoader(loader, device=torch.device("cpu"))
        return loader.track(prefetcher) if is_tracked else prefetcher

    assert_resumes_on_more_ranks(create_loader, lambda batch: batch[1].tolist(), 50, wrap_loader, is_padded=is_tracked)


class CutIndexDataset:
    """A lhotse dataset that returns the numeric suffix of each cut's id."""

    def __getitem__(self, cuts):
        return [int(cut.id.rpartition("-")[2]) for cut in cuts]


def create_cuts():
    from lhotse import CutSet
    from lhotse.testing.dummies import DummyManifest

    return DummyManifest(CutSet, begin_id=0, end_id=400)


def test_self_sharding_lhotse_sampler_is_not_sharded_again():
    from lhotse.dataset import SimpleCutSampler

    def read_epoch(rank):
        sampler = SimpleCutSampler(create_cuts(), max_cuts=4, shuffle=True)
        return list(chain(*rankwise.DataLoader(CutIndexDataset(), None, sampler=sampler)))

    assert sorted(chain(*run_on_ranks(2, read_epoch))) == list(range(400))


def test_lhotse_sampler_without_checkpoint_support_is_sharded_and_state_dict_raises():
    from lhotse.dataset import SimpleCutSampler

    def read_epoch(rank):
        sampler = SimpleCutSampler(create_cuts(), max_duration=4.0, shuffle=True, world_size=1, rank=0)
        loader = rankwise.DataLoader(CutIndexDataset(), None, sampler=sampler, group=dist.group.WORLD)
        samples = list(chain(*loader))
        with pytest.raises(rankwise.RankwiseError, match="SimpleCutSampler does not support checkpointing"):
            loader.state_dict()
        return samples

    assert sorted(chain(*run_on_ranks(2, read_epoch))) == list(range(400))


@pytest.mark.parametrize("class_name", ["DynamicCutSampler", "DynamicBucketingSampler"])
def test_single_process_lhotse_sampler_is_sharded_and_resumes(class_name, tmp_path):
    import lhotse.dataset

    manifest_path = tmp_path / "cuts.jsonl"
    create_cuts().to_file(manifest_path)
    len(lhotse.CutSet.from_file(manifest_path, indexed=True))  # Write the index file before the ranks start.

    def create_loader():
        indexed_cuts = lhotse.CutSet.from_file(manifest_path, indexed=True)  # Required by lhotse's `state_dict`.
        options = {"num_buckets": 2, "duration_bins": [0.5]} if "Bucket" in class_name else {}
        sampler_class = getattr(lhotse.dataset, class_name)
        sampler = sampler_class(indexed_cuts, max_duration=4.0, shuffle=True, world_size=1, rank=0, **options)
        return rankwise.DataLoader(CutIndexDataset(), None, sampler=sampler, group=dist.group.WORLD)

    def resume_second_epoch(rank):
        loader = create_loader()
        list(loader)
        first_batches = list(islice(iterator := iter(loader), 5))
        resumed_loader = create_loader()
        resumed_loader.load_state_dict(loader.state_dict())
        return len(first_batches), list(resumed_loader) + list(resumed_loader) == list(iterator) + list(loader)

    assert_resumes_on_more_ranks(create_loader, list, 400)
    assert run_on_ranks(2, resume_second_epoch) == [(5, True)] * 2
