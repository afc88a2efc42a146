from dataclasses import dataclass

from afterpod.runtime.settings import setting


def _stream_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a number of streams: it must be 1 or more")
    return int(text)


@dataclass(frozen=True)
class ApiLogSettings:
    api_logs: bool = setting(
        False, "Follow container logs through the API server, with no access to the nodes."
    )
    # Each costs the API server and a kubelet a connection, and afterpod a thread.
    api_log_streams: int = setting(
        100,
        "The most log requests open at once. Further containers are read in turns.",
        "N",
        _stream_count,
    )
