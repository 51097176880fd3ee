"""The comparison of installed framework versions with the minimum versions."""

import re
import sys
from types import SimpleNamespace

import pytest

from rankwise import RankwiseError
from rankwise.coordinator.framework_versions import require_supported_version


@pytest.fixture(autouse=True)
def _set_minimum_version(monkeypatch):
    monkeypatch.setattr("rankwise.coordinator.framework_versions.MINIMUM_VERSIONS", {"framework": "2.5"})


@pytest.mark.parametrize(
    "version", ["2.5", "2.5.0rc0", "2.5.0.dev0", "2.5.0a0+git1a2b", "2.5.1+cu128", "2.10.0", "3.0"]
)
def test_minimum_version_its_prereleases_and_later_versions_are_accepted(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "framework", SimpleNamespace(__version__=version))
    require_supported_version("framework")


@pytest.mark.parametrize("version", ["1.10.0", "2.4.9", "2.4.0.post9", "2.4.0+2.6"])
def test_earlier_version_raises(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "framework", SimpleNamespace(__version__=version))
    with pytest.raises(RankwiseError, match=re.escape(f"requires framework>=2.5, but {version} is installed")):
        require_supported_version("framework")
