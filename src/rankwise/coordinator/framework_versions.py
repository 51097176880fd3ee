"""The minimum supported version of each framework. A test checks that pyproject.toml declares the same versions."""

import sys

from packaging.version import Version

from ..errors import RankwiseError

MINIMUM_VERSIONS = {"lightning": "2.5", "accelerate": "1.10", "transformers": "5.6"}
_FRAMEWORK_BY_PACKAGE = {"pytorch_lightning": "lightning", "lightning_fabric": "lightning"}


def require_supported_version(package: str) -> None:
    """Raise if `package`, which is about to use a rankwise loader or sampler, is older than its minimum version.

    The version ranges of rankwise's extras do not constrain a framework that was installed separately.
    """
    minimum_version = MINIMUM_VERSIONS.get(_FRAMEWORK_BY_PACKAGE.get(package, package))
    if minimum_version is None:
        return
    installed_version = sys.modules[package].__version__
    # Compare only the release numbers, so that a pre-release such as 2.5.0rc0 satisfies the minimum 2.5.
    if Version(installed_version).release < Version(minimum_version).release:
        raise RankwiseError(
            f"rankwise requires {package}>={minimum_version}, but {installed_version} is installed, which could drop "
            f"or repeat samples. Upgrade {package}. Without an upgrade, rankwise loaders still work in a custom "
            f"training loop, and torch loaders still work with {package}."
        )
