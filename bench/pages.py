"""Times each page of `afterpod ui`, by the server's CPU time for one request.

    python bench/pages.py FOLDER/many_pods-1000000

The archive is one that `queries.py FOLDER` has built. It needs Linux.
"""

import re
import statistics
import sys
import tempfile
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from contestants import Process
from query_archives import DAY, END, LAST_DAY, at

ROUNDS = 7
RUN = "target=job/train-0&namespace=team-0"
PAGES = {
    "Failures of a day": f"?since={LAST_DAY}",
    "Failures, after an empty day and week": "?",
    "Failures with a cause that none has": "?cause=evicted",
    "Pods of a day": f"pods?since={LAST_DAY}",
    "Pods, after an empty day and week": "pods?",
    "Pods with a cause that none has": "pods?cause=evicted",
    "Report of 7 days": f"report?since={at(END - 7 * DAY)}",
    "Report of 30 days": f"report?since={at(END - 30 * DAY)}",
    "A run": f"why?{RUN}",
    "A run, in any namespace": "why?target=job/train-0",
    "An unknown name": "why?target=trian-0-0-x",
    "A node": "why?target=node/node-3",
    "A log": f"logs?{RUN}",
    "Follow": f"logs?{RUN}&follow=1",
}


def cost(server, url):
    before = server.cpu()
    try:
        response = urlopen(url)
    except HTTPError as error:
        response = error
    with response:
        assert b"train-" in response.read() or "evicted" in url, url
    assert response.status == (404 if "trian" in url else 200), url
    return server.cpu() - before


def main(root, folder):
    command = [sys.executable, "-m", "afterpod", "ui", "--no-browser", "--archive", root]
    with Process(command, folder, "token=") as server:
        home, token = re.search(r"(http\S+)\?(token=\S+)", server.log.read_text()).groups()
        print("| Page | CPU s |\n|---|--:|")
        for name, query in PAGES.items():
            costs = [cost(server, f"{home}{query}&{token}") for _ in range(ROUNDS)]
            print(f"| {name} | {statistics.median(costs):.2f} |", flush=True)
        print(f"\nThe server's peak was {server.peak_mib():.0f} MiB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
