"""The import rules that CONTRIBUTING.md states."""

import ast
from graphlib import TopologicalSorter

import pytest
from support.processes import ROOT_DIRECTORY, TESTS_DIRECTORY

SOURCE_DIRECTORY = ROOT_DIRECTORY / "src" / "rankwise"
ADAPTERS = {"lightning", "ignite", "accelerate", "transformers", "ray"}
LAYERS = [  # From the lowest to the highest.
    {"__init__", "errors", "utils"},
    {"index_stream", "rng", "ipc"},
    {"sharding"},
    {"checkpoint"},
    {"samplers"},
    {"sampler_state"},
    {"distributed"},
    {"progress"},
    {"results"},
    {"map_style", "iterable"},
    {"coordinator"},
    {"distributed_sampler"},
    {"dataloader"},
    {"adapter_api"},
    {"diagnostics"},
    ADAPTERS,
    {"__main__"},
]
SYNTAX_TREES = {
    path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts: ast.parse(path.read_text())
    for path in SOURCE_DIRECTORY.rglob("*.py")
}


def iter_imported_modules(module):
    """Yield the rankwise modules that `module` imports at run time."""
    tree = SYNTAX_TREES[module]
    guards = [node for node in tree.body if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test)]
    for node in set(ast.walk(tree)) - {node for guard in guards for node in ast.walk(guard)}:
        if isinstance(node, ast.ImportFrom) and node.level:
            target = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
            for alias in node.names:
                candidates = (*target, alias.name), target, (*target, "__init__")
                yield next(candidate for candidate in candidates if candidate in SYNTAX_TREES)


def test_every_module_is_in_a_layer():
    assert {module[0] for module in SYNTAX_TREES} == set().union(*LAYERS)


@pytest.mark.parametrize("layer_index", range(len(LAYERS)))
def test_modules_import_only_from_their_layer_and_lower_layers(layer_index):
    modules = [module for module in SYNTAX_TREES if module[0] in LAYERS[layer_index]]
    imported_packages = {target[0] for module in modules for target in iter_imported_modules(module)}
    assert imported_packages <= set().union(*LAYERS[: layer_index + 1])


def test_source_has_no_import_cycle():
    graph = {module: set(iter_imported_modules(module)) for module in SYNTAX_TREES}
    assert len(list(TopologicalSorter(graph).static_order())) > 50


def test_providers_are_independent_and_iterable_does_not_inspect_samplers():
    def list_imported_packages(package):
        return {
            target[0] for module in SYNTAX_TREES if module[0] == package for target in iter_imported_modules(module)
        }

    assert not list_imported_packages("iterable") & {"map_style", "sampler_state", "samplers"}
    assert "iterable" not in list_imported_packages("map_style")


def test_adapters_use_only_adapter_api():
    adapters = [module for module in SYNTAX_TREES if module[0] in ADAPTERS]
    imported = {target for module in adapters for target in iter_imported_modules(module) if target[0] != module[0]}
    assert imported == {("errors",), ("adapter_api",)}
    nodes = (node for module in adapters for node in ast.walk(SYNTAX_TREES[module]))
    attribute_names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    internal_names = {"_coordinator", "_required_coordinator", "_framework_hooks", "epochs", "user_sampler"}
    assert not attribute_names & {*internal_names, "sharding_options", "topology"}


def test_only_call_stack_module_inspects_caller_frames():
    modules = [module for module, tree in SYNTAX_TREES.items() if "_getframe" in ast.dump(tree)]
    assert [module for module in modules if module[0] != "diagnostics"] == [("coordinator", "call_stack")]


def test_test_module_names_are_unique():
    """pytest and forkserver workers import each test module by its base name."""
    names = [path.name for path in TESTS_DIRECTORY.rglob("test_*.py")]
    assert len(names) == len(set(names))
