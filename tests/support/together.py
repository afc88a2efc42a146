"""Runs cluster scenarios side by side, since each spends most of its time waiting for kubelet."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

# Few, since an overloaded kubelet reports a container too late for its log to be sealed.
AT_ONCE = 3


@contextmanager
def together(cluster, tmp_path_factory, scenarios):
    """Gives each scenario's future. Each is called with the cluster, a namespace and a folder."""

    def play(scenario, folder):
        with cluster.namespace() as namespace:
            scenario(cluster, namespace, folder)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {each: pool.submit(play, each, tmp_path_factory.mktemp("case")) for each in scenarios}
