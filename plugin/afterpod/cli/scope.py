"""The flags of the verbs that work on an archive's files directly."""

from dataclasses import dataclass
from pathlib import Path

from afterpod.archive import layout
from afterpod.history.selector import Selector
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import namespace_name, setting


@dataclass(frozen=True)
class FileScope:
    archive: Path = setting(Path("archive"), "The archive's folder.", "DIR", Path)
    namespace: tuple[str, ...] = setting(
        (), "Only this namespace; can be repeated.", "NAME", namespace_name, short="-n"
    )
    selector: Selector = setting(
        Selector(), "Only pods and Jobs with these labels.", "LABELS", Selector.parse, short="-l"
    )

    def folders(self) -> list[str]:
        if not self.archive.is_dir():
            raise AfterpodError(f"there is no archive at {self.archive}: name it with --archive")
        layout.check_format(self.archive)
        return list(dict.fromkeys(self.namespace)) or layout.folders(self.archive)
