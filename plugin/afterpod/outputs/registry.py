"""The list of outputs. To add one, add its settings and its constructor here."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from afterpod.outputs.clearml import ClearmlOutput, ClearmlSettings
from afterpod.outputs.driver import Output
from afterpod.outputs.emit import EmitOutput, EmitSettings
from afterpod.outputs.notify.destinations import NotifySettings, destinations_of
from afterpod.outputs.notify.notify_output import NotifyOutput
from afterpod.runtime.settings import section
from afterpod.transport.security import SecuritySettings


@dataclass(frozen=True)
class OutputSettings:
    emit: EmitSettings = section(EmitSettings, "Forward output")
    clearml: ClearmlSettings = section(ClearmlSettings, "ClearML output")
    notify: NotifySettings = section(NotifySettings, "Notifications")


def enabled_outputs(settings: OutputSettings, security: SecuritySettings) -> Iterator[Output[Any]]:
    """Create the outputs that are turned on. Raises AfterpodError if one is misconfigured."""
    if settings.emit.emit_to:
        yield EmitOutput(settings.emit, security)
    if settings.clearml.clearml:
        yield ClearmlOutput(os.environ)
    for destination in destinations_of(settings.notify):
        yield NotifyOutput(destination, settings.notify)
