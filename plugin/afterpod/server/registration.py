"""Keeps the APIService registered only while it works.

While kube-apiserver cannot reach a registered APIService, no namespace of the cluster can finish
being deleted: https://github.com/kubernetes/kubernetes/issues/60807
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from afterpod.history.objects import Metadata, PodObject
from afterpod.remote.api_format import BASE_PATH
from afterpod.runtime import metrics
from afterpod.runtime.tasks import Backoff, in_daemon_thread, until_first_ends
from afterpod.transport.kube_api import ASK_SECONDS, Api, ApiError

log = logging.getLogger("afterpod")

CHECK_SECONDS = 5
RETRY_SECONDS = 1
# For kube-apiserver to learn of a new registration, or of a front that replaced another.
GRACE_SECONDS = 10
# After a withdrawal. Each new attempt can delay a deletion, so they become rare.
PAUSE_SECONDS = (10, 600)
WATCH_SECONDS = 300


class _Spec(msgspec.Struct):
    service: dict[str, Any] | None = None


class _Object(msgspec.Struct):
    metadata: Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)


class Registration:
    """`manifest` is the APIService. It is deleted with `owner`, a ClusterRole.

    `fronts` lists the release's fronts, among which this process is the pod `name`.
    """

    def __init__(
        self,
        api: Api,
        manifest: dict[str, Any],
        owner: str,
        fronts: Callable[[], list[PodObject]],
        name: str,
    ) -> None:
        self._api, self._manifest, self._owner = api, manifest, owner
        self._fronts, self._name = fronts, name
        self._path = f"/apis/apiregistration.k8s.io/v1/apiservices/{manifest['metadata']['name']}"
        self._lock = threading.Lock()  # a cancelled registration goes on in its thread

    async def run(self) -> None:
        """Run until cancelled."""
        await until_first_ends([self._keep(), in_daemon_thread(self._await_namespace_deletion)])
        # Now, since the namespace controller starts to delete this pod's account in 5 s.
        await self._achieve(lambda: self._withdraw("afterpod's namespace is being deleted"))
        await asyncio.Event().wait()

    async def withdraw_if_last(self) -> bool:
        """For a front that stops. Return whether no other one serves."""

        def withdraw() -> bool:
            return not self._serving() - {self._name} and self._withdraw("the last front stops")

        return await self._attempt(withdraw)

    async def _attempt(self, step: Callable[[], bool]) -> bool:
        def locked() -> bool:
            with self._lock:
                return step()

        try:
            return await in_daemon_thread(locked)
        except ApiError as error:
            metrics.warn("registration", f"cannot manage the APIService: {error}")
            return False

    async def _achieve(self, step: Callable[[], bool]) -> None:
        waiting = Backoff(RETRY_SECONDS / 2, CHECK_SECONDS)
        while not await self._attempt(step):  # noqa: ASYNC110
            await asyncio.sleep(waiting.next())

    async def _keep(self) -> None:
        pause = Backoff(*PAUSE_SECONDS)
        while True:
            await self._achieve(self._register)
            await self._withdraw_when_unreachable(pause)
            await asyncio.sleep(pause.next())

    async def _withdraw_when_unreachable(self, pause: Backoff) -> None:
        """Ask as a client would: the condition `Available` stays true with a wrong CA."""
        worked = time.monotonic()
        while True:
            try:
                await in_daemon_thread(lambda: self._api.ask(BASE_PATH, timeout=CHECK_SECONDS))
            except ApiError as error:
                if error.status == 404 and not await self._attempt(self._exists):
                    return  # another front has withdrawn it, or someone has deleted it
                why = f"kube-apiserver cannot reach the fronts, as behind a firewall ({error})"
                is_overdue = time.monotonic() - worked > GRACE_SECONDS
                if is_overdue and await self._attempt(partial(self._withdraw, why)):
                    return
                await asyncio.sleep(RETRY_SECONDS)
            else:
                pause.reset()
                await asyncio.sleep(CHECK_SECONDS)
                worked = time.monotonic()

    def _serving(self) -> set[str]:
        staying = (pod for pod in self._fronts() if not pod.metadata.deletion_timestamp)
        return {pod.metadata.name for pod in staying if pod.status.condition("Ready", "True")}

    def _exists(self) -> bool:
        return self._api.find(self._path, _Object) is not None

    def _is_ours(self, found: _Object) -> bool:
        ours, theirs = self._manifest["spec"]["service"], found.spec.service or {}
        return all(theirs.get(key) == ours[key] for key in ("namespace", "name"))

    def _register(self) -> bool:
        if self._name not in self._serving() or self._is_namespace_deleted():
            return False
        if (found := self._api.find(self._path, _Object)) and not self._is_ours(found):
            metrics.warn("registration", f"another release has the API: {found.spec.service}")
            return False
        version = "rbac.authorization.k8s.io/v1"
        if not (owner := self._api.find(f"/apis/{version}/clusterroles/{self._owner}", _Object)):
            return False
        reference = {"apiVersion": version, "kind": "ClusterRole", "name": self._owner}
        metadata = self._manifest["metadata"]
        metadata["ownerReferences"] = [{**reference, "uid": owner.metadata.uid}]
        self._api.apply(self._path, self._manifest, "afterpod", force=True)
        log.info("registered the APIService")
        return True

    def _withdraw(self, why: str) -> bool:
        if (found := self._api.find(self._path, _Object)) and self._is_ours(found):
            self._api.ask(self._path, "DELETE")
            log.warning("withdrew the APIService: %s", why)
        return True

    def _is_namespace_deleted(self) -> bool:
        found = self._api.find(f"/api/v1/namespaces/{self._api.namespace}", _Object)
        return not found or found.metadata.deletion_timestamp is not None

    def _await_namespace_deletion(self) -> None:
        selector = f"metadata.name={self._api.namespace}"
        query = {"watch": "true", "fieldSelector": selector, "timeoutSeconds": WATCH_SECONDS}
        while True:
            with (
                contextlib.suppress(ApiError),
                self._api.stream("/api/v1/namespaces", query, WATCH_SECONDS + ASK_SECONDS) as body,
            ):
                if any(self._is_namespace_deleted() for _ in body):
                    return
            time.sleep(RETRY_SECONDS)
