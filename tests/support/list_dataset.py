"""A dataset that keeps its samples in an attribute, as most custom datasets do."""

from torch.utils.data import Dataset


class ListDataset(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]
