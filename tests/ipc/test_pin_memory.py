"""torch's pinning thread reads the batches from the transport."""

import pytest
import torch

import rankwise

GPU_MARKS = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == 7:
            raise OSError("truncated file")
        return torch.full((3, 128, 128), float(index)), index


def mock_accelerator(monkeypatch):
    """Run torch's pinning thread without a device. Pinning is a copy."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: torch.nn.Buffer(tensor.clone()))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: isinstance(tensor, torch.nn.Buffer))


@pytest.mark.parametrize("persistent_workers", [False, True])
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=GPU_MARKS)])
def test_pinned_batches_survive_asynchronous_transfer(device, persistent_workers, monkeypatch):
    if device == "cpu":
        mock_accelerator(monkeypatch)
    options = {"num_workers": 2, "persistent_workers": persistent_workers, "max_failed_samples": 1, "timeout": 60}
    loader, transferred = rankwise.DataLoader(Images(), 4, pin_memory=True, **options), []
    for _ in range(2):
        for images, labels in loader:
            assert images.is_pinned() and labels.is_pinned()
            transferred.append((images.to(device, non_blocking=True), labels.to(device, non_blocking=True)))
        assert [failure.index for failure in loader.failed_samples] == [7]
    assert len(transferred) == 100
    assert all((images == labels.view(-1, 1, 1, 1)).all() for images, labels in transferred)
