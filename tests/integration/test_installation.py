"""The package works from a wheel, an sdist and a git URL, outside the checkout."""

import os
import re
import shutil
import site
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support.processes import ROOT_DIRECTORY, run_command

from rankwise.coordinator.framework_versions import MINIMUM_VERSIONS

pytestmark = pytest.mark.slow
USER_SCRIPT = """
import rankwise

def create_loader():
    return rankwise.DataLoader(range(1000), batch_size=32, shuffle=True)

if __name__ == "__main__":
    loader = create_loader()
    print(len(loader.gather(list(loader))), rankwise.__file__)
"""


@pytest.mark.parametrize("package_type", ["wheel", "sdist", "git"])
def test_package_installs_and_runs_in_new_environment(package_type, tmp_path):
    if package_type == "git":
        if not (ROOT_DIRECTORY / ".git").exists():
            pytest.skip("needs a git checkout")
        package = f"git+{ROOT_DIRECTORY.resolve().as_uri()}"
    else:
        run_command(
            [sys.executable, "-m", "hatchling", "build", "--target", package_type, "--directory", tmp_path / "dist"],
            cwd=ROOT_DIRECTORY,
        )
        [package] = (tmp_path / "dist").iterdir()
    run_command([sys.executable, "-m", "venv", "--without-pip", tmp_path / "new"])
    bin_directory, command_options = tmp_path / "new" / "bin", {"cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    [site_packages] = tmp_path.glob("new/lib/*/site-packages")
    # Reuse this environment's torch and pip to avoid downloads. This does not expose the checkout's editable install.
    (site_packages / "dependencies.pth").write_text(os.linesep.join(site.getsitepackages()))
    pip_options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run_command([bin_directory / "python", "-m", "pip", "install", *pip_options, package], **command_options)
    assert (site_packages / "rankwise" / "py.typed").exists()

    (tmp_path / "train.py").write_text(USER_SCRIPT)
    assert run_command([bin_directory / "python", "train.py"], **command_options).split() == [
        "1000",
        str(site_packages / "rankwise" / "__init__.py"),
    ]
    assert "OK" in run_command([bin_directory / "rankwise", "check", "train.py:create_loader"], **command_options)


def test_minimum_framework_versions_match_pyproject_and_requirements():
    pinned_versions = dict(
        re.findall(r"(?m)^(\w+)\S*==(\d+\.\d+)", (ROOT_DIRECTORY / "requirements-floors.txt").read_text())
    )
    declared_versions = dict(
        re.findall(r'"(lightning|accelerate|transformers)>=([\d.]+)', (ROOT_DIRECTORY / "pyproject.toml").read_text())
    )
    assert MINIMUM_VERSIONS == declared_versions == {name: pinned_versions[name] for name in MINIMUM_VERSIONS}


def test_floors_file_pins_minimum_version_of_each_dependency():
    pinned_versions = dict(
        re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT_DIRECTORY / "requirements-floors.txt").read_text())
    )
    project = tomllib.loads((ROOT_DIRECTORY / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["examples"]):
        [minimum] = (specifier.version for specifier in requirement.specifier if specifier.operator == ">=")
        assert Version(pinned_versions[requirement.name]) == Version(minimum)


@pytest.fixture
def setup_project(tmp_path):
    """Return a project directory that has `scripts/setup` and no requirements."""
    shutil.copytree(ROOT_DIRECTORY / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "requirements-dev.txt").touch()
    return tmp_path


def write_python_3_11_stub(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/bin/sh\necho 3.11\n")
    path.chmod(0o755)


def run_setup(project_directory, interpreter, **options):
    env = {"RANKWISE_PYTHON": str(interpreter), "RANKWISE_VENV": ".venv"}
    return run_command([project_directory / "scripts" / "setup", "dev"], env=env, **options)


def test_setup_recreates_environment_from_older_python_once(setup_project):
    environment_directory = setup_project / ".venv"
    write_python_3_11_stub(environment_directory / "bin" / "python")
    (environment_directory / "pyvenv.cfg").touch()
    assert "Recreating .venv" in run_setup(setup_project, sys.executable)
    assert run_command([environment_directory / "bin" / "python", "-V"]) == run_command([sys.executable, "-V"])
    assert run_setup(setup_project, sys.executable) == ""


def test_setup_rejects_unsupported_python(setup_project):
    write_python_3_11_stub(interpreter := setup_project / "python")
    assert f"need Python 3.14 or 3.15, but {interpreter} is Python 3.11" in run_setup(
        setup_project, interpreter, code=1
    )
    assert not (setup_project / ".venv").exists()
