"""Runs each Python block of docs/libraries.md on two real ranks."""

import pytest
import torch
from integration.test_docs import extract_code_blocks
from support.processes import ROOT_DIRECTORY, run_on_ranks
from test_loaders import CutIndexDataset, create_cuts

import rankwise

LEGACY_PACKAGES = {"torch_geometric", "monai"}


def make_recipe_parameter(block):
    module_name = block.split()[1]
    package_name = module_name.partition(".")[0]
    marks = [pytest.mark.legacy] if package_name in LEGACY_PACKAGES else []
    return pytest.param(package_name, block, id=module_name, marks=marks)


def make_recipe_inputs(package_name):
    """Return the variables that the recipe for `package_name` uses without defining them."""
    match package_name:
        case "torch_geometric":
            from torch_geometric.data import Data

            return {"graphs": [Data(x=torch.ones(2, 1))] * 20}
        case "lhotse":
            return {"speech": CutIndexDataset(), "cuts": create_cuts()}
        case _:
            return {"dataset": list(range(20)), "images": [(torch.zeros(3, 2, 2), 0)] * 20}


@pytest.mark.parametrize(
    ("package_name", "block"),
    [make_recipe_parameter(block) for block in extract_code_blocks(ROOT_DIRECTORY / "docs" / "libraries.md")],
)
def test_recipe_runs_on_two_ranks(package_name, block):
    def run_recipe(rank):
        namespace = {"torch": torch, "rankwise": rankwise, **make_recipe_inputs(package_name)}
        exec(block, namespace)
        return namespace["state"]["done"] if "state" in namespace else True

    assert run_on_ranks(2, run_recipe) == [True, True]
