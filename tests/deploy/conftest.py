import pytest

from afterpod import __version__
from support.deploy import REPOSITORY, build_image


@pytest.fixture(scope="session")
def image(cluster, tmp_path_factory):
    """Builds the real image, and loads it into the cluster."""
    archive = build_image(
        "Dockerfile", f"{REPOSITORY}:{__version__}", tmp_path_factory.mktemp("build")
    )
    cluster.import_image(archive)
    archive.unlink()
