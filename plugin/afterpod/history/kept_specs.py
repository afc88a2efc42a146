"""Makes the `spec` record of a pod that opts in: a manifest that creates the same pod again."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from afterpod.history.objects import Metadata
from afterpod.history.translate import subject_fields
from afterpod.records import Pod, Spec
from afterpod.runtime.credentials import REDACTED, masked, names_credential

ANNOTATION = "afterpod/keep-spec"
# Admission or a queue sets these, and refuses or blocks a new pod that has them.
_SET_BY_CLUSTER = (
    *("ephemeralContainers", "overhead", "preemptionPolicy", "priority", "schedulingGates"),
    "serviceAccount",
)
# With these labels a controller would adopt the new pod. The annotations describe the old one.
_OF_THE_OLD_POD = re.compile(
    r"(batch\.kubernetes\.io/)?(controller-uid|job-name)|(pod-template|controller-revision)-hash"
    r"|kubectl\.kubernetes\.io/last-applied-configuration|kubernetes\.io/config\..*"
    r"|cni\.projectcalico\.org/(podIPs?|containerID)|.*/networks?-status|k8s\.ovn\.org/pod-networks"
)
_TOKEN_VOLUME = re.compile(r"kube-api-access-\w{5}")
_ASSIGNMENT = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)
# A switch, or a reference that kubelet resolves.
_NO_SECRET = re.compile(r"true|false|[01]?|\$\(\w+\)", re.IGNORECASE)
# As far back as the rules for `mysql ... -p` and the like look.
_CONTEXT_CHARACTERS = 250


def opts_in(metadata: Metadata, default: bool = False) -> bool:
    value = (metadata.annotations or {}).get(ANNOTATION)
    return default if value is None else value.strip().lower() == "true"


class _SpecMasker:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self.places: list[str] = []

    def _text(self, text: str, place: str, before: str = "", name: str = "") -> str:
        """`before` is the text that leads up to it, and `name` its variable or flag."""
        result = masked(text)
        is_secret = result == text and before and not masked(before + text).endswith(text)
        if (is_secret or names_credential(name)) and not _NO_SECRET.fullmatch(text):
            result = REDACTED
        if (result := self._redact(result)) != text:
            self.places.append(place)
        return result

    def _command_line(self, words: list[str], place: str, line: list[str]) -> list[str]:
        """`line` has the words before these, since `args` continues `command`."""
        result = []
        for at, word in enumerate(words):
            flag = line[-1] if line and re.fullmatch(r"-[\w.-]+", line[-1]) else ""
            lead, value, name = "", word, "" if word.startswith("--") else flag
            if (
                flag != "-c"
                and not names_credential(name)
                and (pair := _ASSIGNMENT.fullmatch(word))
            ):
                lead, value, name = f"{pair[1]}=", pair[2], pair[1]
            before = " ".join([*line[-20:], lead])[-_CONTEXT_CHARACTERS:]
            result.append(lead + self._text(value, f"{place}[{at}]", before, name))
            line.append(result[-1])
        return result

    def value(self, value: Any, place: str) -> Any:
        if isinstance(value, list):
            names = (v.get("name", at) if isinstance(v, dict) else at for at, v in enumerate(value))
            return [self.value(v, f"{place}[{n}]") for v, n in zip(value, names, strict=True)]
        if not isinstance(value, dict):
            return self._text(value, place) if isinstance(value, str) else value
        result: dict[str, Any] = {}
        line: list[str] = []
        for key, item in sorted(value.items(), key=lambda pair: pair[0] == "args"):
            inner = f"{place}.{key}"
            if key in ("command", "args") and isinstance(item, list):
                result[key] = self._command_line(item, inner, line)
            elif key == "value" and isinstance(item, str):  # of a variable or an HTTP header
                name = value.get("name", "")
                result[key] = self._text(item, inner, f"{name}: ", name)
            elif place.endswith((".annotations", ".options", ".volumeAttributes")):
                result[key] = self._text(item, inner, f"{key}=")
            else:
                result[key] = self.value(item, inner)
        return result


def _without_token_volume(holder: dict[str, Any], key: str) -> None:
    """Admission adds one to each new pod."""
    if kept := [each for each in holder.pop(key, ()) if not _TOKEN_VOLUME.fullmatch(each["name"])]:
        holder[key] = kept


def spec_record(source: msgspec.Raw, first: Pod, redact: Callable[[str], str]) -> Spec:
    """`source` is the pod as the API server sent it."""
    pod = msgspec.json.decode(source)
    metadata, spec = pod["metadata"], pod["spec"]
    # The scheduler's choice of a node is in no manager's fields.
    managed = (each.get("fieldsV1") or {} for each in metadata.get("managedFields") or ())
    if not any("f:nodeName" in fields.get("f:spec", ()) for fields in managed):
        spec.pop("nodeName", None)
    spec = {key: value for key, value in spec.items() if key not in _SET_BY_CLUSTER}
    _without_token_volume(spec, "volumes")
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        _without_token_volume(container, "volumeMounts")
    maps = {
        name: {k: v for k, v in metadata.get(name, {}).items() if not _OF_THE_OLD_POD.fullmatch(k)}
        for name in ("labels", "annotations")
    }
    masker = _SpecMasker(redact)
    # With a generated name it can be created while the old pod still exists.
    names = {
        "generateName": metadata.get("generateName") or f"{first.pod}-",
        "namespace": first.namespace,
    }
    manifest = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": names | masker.value({k: v for k, v in maps.items() if v}, "metadata"),
        "spec": masker.value(spec, "spec"),
    }
    return Spec(
        time=first.time,
        **subject_fields(first),
        message=f"the spec of pod {first.pod} was kept",
        manifest=manifest,
        masked=masker.places,
    )
