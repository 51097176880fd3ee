"""Run each page's Python blocks on two real ranks, and check the links. tests/libraries runs libraries.md."""

import re
import sys
from importlib.util import find_spec

import pytest
import torch
from support.fake_samplers import RaggedBatchSampler, Shuffler
from support.processes import ROOT_DIRECTORY, run_command, run_on_ranks

import rankwise

pytestmark = pytest.mark.slow
PAGES = [ROOT_DIRECTORY / "README.md", *sorted((ROOT_DIRECTORY / "docs").glob("*.md"))]


def extract_code_blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


def create_page_variables():
    """Return the variables that the pages use without defining them."""
    import lightning
    import torchmetrics
    import transformers

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.accuracy = torch.nn.Linear(3, 2), torchmetrics.Accuracy("multiclass", num_classes=2)

        def forward(self, inputs):
            return self.layer(inputs)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def predict_step(self, batch):
            return self(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    return {
        "torch": torch,
        "rankwise": rankwise,
        "dataset": torch.utils.data.TensorDataset(torch.rand(37, 3), torch.randint(2, (37,))),
        "lengths": torch.randint(1, 99, (37,)),
        "texts": [{"input_ids": [1, 2], "labels": [1, 2]}] * 37,
        "sampler": Shuffler(37),
        "batch_sampler": RaggedBatchSampler(37, [9]),
        "model": (model := torch.nn.Linear(3, 2)),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "module": Module(),
        "language_model": transformers.GPT2LMHeadModel(config),
    }


def run_page(rank, page):
    namespace = {"__name__": "__main__", **create_page_variables()}
    for block in extract_code_blocks(page):
        if page.name == "recipes.md":  # Each recipe must be self-contained.
            namespace |= create_page_variables()
        exec(compile(block, page.name, "exec"), namespace)
    return len(extract_code_blocks(page))


def list_heading_anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in re.findall(r"(?m)^#+ (.*)", prose)]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_code_blocks(page) and page.name != "libraries.md"],
    ids=lambda page: page.name,
)
def test_python_blocks_run(page, request, tmp_path):
    if page.stem in ("ray", "ignite") and find_spec(page.stem) is None:
        pytest.skip(f"{page.stem.title()} has no build for Python 3.15")
    if page.name == "ray.md":
        run_command([*request.getfixturevalue("isolated"), sys.executable, __file__], cwd=tmp_path)
    elif page.name == "check.md":  # rankwise.check starts its own ranks.
        assert run_page(0, page)
    else:
        assert all(run_on_ranks(2, run_page, page))


def test_readme_shows_actual_output_of_check():
    [(command, expected_output)] = re.findall(r"(?s)```console\n\$ rankwise (.*?)\n(.*?)```", PAGES[0].read_text())
    output = run_command(
        [sys.executable, "-m", "rankwise", *command.split()], cwd=ROOT_DIRECTORY, code=1, env={"COLUMNS": "80"}
    )
    assert [line.rstrip() for line in output.splitlines()] == expected_output.splitlines()


def test_relative_links_point_to_existing_files_and_headings():
    pages = [*PAGES, ROOT_DIRECTORY / "CHANGELOG.md", ROOT_DIRECTORY / "CONTRIBUTING.md"]
    links = [
        (page, url) for page in pages for url in re.findall(r"\]\(([^)]+)\)", page.read_text()) if "://" not in url
    ]
    assert len(links) > 20
    for page, url in links:
        path, _, anchor = url.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {url}, but that file does not exist"
        assert not anchor or anchor in list_heading_anchors(target), f"{page.name} links to {url}, a missing heading"


if __name__ == "__main__":
    import ray

    ray.init(num_cpus=3, include_dashboard=False)
    run_page(0, ROOT_DIRECTORY / "docs" / "ray.md")
