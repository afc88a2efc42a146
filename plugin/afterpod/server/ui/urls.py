"""Builds and reads the pages' URLs. All of a view's state is in its query string."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlencode

from afterpod.query.model import DiagnosisAnswer, OtherRun, PodAnswer, Row, Scope, Target
from afterpod.runtime.errors import UsageError, parsed
from afterpod.runtime.settings import namespace_name

T = TypeVar("T")

# What comes before the path of every page. The guard sets it for each request.
ROOT = ContextVar("root", default="")
STATIC = "/static/"


def url(path: str, /, **parameters: object) -> str:
    given = {name: value for name, value in parameters.items() if value not in (None, "", False)}
    path = ROOT.get() + path
    return f"{path}?{urlencode(given, safe='/:', errors='replace')}" if given else path


class Parameters:
    """A request's query string. An empty value, as a form sends it, counts as none."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        """Read a value without the spaces that come with a paste."""
        return self.verbatim(name).strip()

    def verbatim(self, name: str) -> str:
        return self._values.get(name, "")

    def parsed(self, name: str, parse: Callable[[str], T]) -> T | None:
        return parsed(parse, self[name], name) if self[name] else None

    def only(self, *names: str) -> dict[str, str]:
        return {name: self[name] for name in names if self[name]}

    @property
    def target(self) -> Target:
        if not (target := self.parsed("target", Target.parse)):
            raise UsageError("name a pod, a uid, or KIND/NAME such as job/train")
        return target

    @property
    def scope(self) -> Scope:
        namespace = self.parsed("namespace", namespace_name)
        return Scope(namespace=(namespace,) if namespace else (), cluster=self["cluster"] or None)


@dataclass(frozen=True)
class RunLinks:
    """Links from the pages of one run. `run` is its uid, since a name means the newest run."""

    target: str = ""
    namespace: str | None = None
    cluster: str | None = None
    run: str | None = None

    @classmethod
    def of_workload(cls, row: Row) -> "RunLinks":
        if row.workload:
            return cls(row.workload, row.namespace, row.cluster, row.workload_uid)
        return cls.of_pod(row)

    @classmethod
    def of_pod(cls, row: Row) -> "RunLinks":
        return cls(row.uid or row.pod or row.workload or "", row.namespace, row.cluster)

    @property
    def parameters(self) -> dict[str, str]:
        return {name: value for name, value in vars(self).items() if value}

    @property
    def scope(self) -> Scope:
        return Parameters(self.parameters).scope

    def why(self, **parameters: object) -> str:
        return url("/why", **self.parameters, **parameters)

    def why_of(self, target: str, namespace: str | None = None) -> str:
        return RunLinks(target, namespace, self.cluster).why()

    def why_of_run(self, run: OtherRun) -> str:
        return RunLinks(self.target, run.namespace, run.cluster, run.uid).why()

    def log(self, **parameters: object) -> str:
        return url("/logs", **self.parameters, **parameters)

    def log_of(self, pod: PodAnswer | DiagnosisAnswer | Row) -> str:
        return self.log(pod=pod.uid or pod.pod)
