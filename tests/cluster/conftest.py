import pytest

from support.cluster import API_IP
from support.proxy import Proxy


@pytest.fixture
def api_proxy(cluster):
    with cluster.network():
        proxy = Proxy(API_IP, 443)
    with proxy:
        yield proxy
