import os

import pytest

pytest.register_assert_rewrite("support")

from support.cluster import Cluster, why_unavailable  # noqa: E402


# First, so that `-m cluster` and `-m "not cluster"` see the mark.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
    # The installs take longest, so they start first.
    items.sort(
        key=lambda item: "cluster" not in item.fixturenames or item.path.parent.name != "deploy"
    )


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One for each xdist worker that needs it. Tests share it, so they look only at their own
    namespace, and leave every component running."""
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def namespace(cluster):
    with cluster.namespace() as name:
        yield name
