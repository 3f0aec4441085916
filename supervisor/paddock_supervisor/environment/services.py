"""What all servers of the daemon share. Only this layer has it, and hands out its parts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from paddock_protocol.baseline import Baseline, Violation
from paddock_protocol.servers import MaterialNames, RunAs
from paddock_supervisor.base.budget import Budget
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.observe.events import AuditTrail, TrailOptions
from paddock_supervisor.packages.installer import Installer
from paddock_supervisor.pipeline.quota import CallCount
from paddock_supervisor.process import Launcher
from paddock_supervisor.state.listing_files import ListingFiles
from paddock_supervisor.state.marks import Marks
from paddock_supervisor.state.rates import RateFiles
from paddock_supervisor.state.records import ServerRecord

FindViolation = Callable[[ServerRecord], Violation | None]


class SecretSource(Protocol):
    """The files of `--secrets-dir`. Both methods block, and raise `secret_file_refused`."""

    directory: Path

    def version(self, folder: str, names: MaterialNames) -> dict[str, object]:
        """For each name that has a file, a value that changes with the file."""

    def read(self, folder: str, names: MaterialNames) -> dict[str, str]:
        """The value of each name that has a file."""


@dataclass
class Services:
    launcher: Launcher
    installer: Installer
    redactor: Redactor
    connect_timeout: float
    oauth_redirect_uri: str
    oauth_client_metadata_url: str | None = None
    run_as_without_material: RunAs = "server"
    trail_options: TrailOptions | None = None
    baseline: Baseline = field(default_factory=Baseline)
    find_violation: FindViolation = lambda record: None
    secret_files: SecretSource | None = None
    listing_files: ListingFiles = field(default_factory=ListingFiles)
    rate_files: RateFiles = field(default_factory=RateFiles)
    marks: Marks = field(default_factory=Marks)
    budget: Budget = field(default_factory=Budget)
    calls: CallCount = field(default_factory=CallCount)

    def __post_init__(self) -> None:
        self.audit = AuditTrail(self.redactor, self.trail_options)
