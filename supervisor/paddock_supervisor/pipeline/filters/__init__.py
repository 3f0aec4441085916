"""The filters, one to a file, and their order."""

from paddock_supervisor.observe import tracing
from paddock_supervisor.observe.file_denials import FileDenials
from paddock_supervisor.observe.git_refusals import GitRefusals
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.packages.store_writes import StoreWrites
from paddock_supervisor.pipeline.calls import CallTable
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.pipeline.filters.argument_headers import ArgumentHeaders
from paddock_supervisor.pipeline.filters.audit import Audit
from paddock_supervisor.pipeline.filters.deleted_folder import DeletedFolder
from paddock_supervisor.pipeline.filters.limit_remarks import LimitRemarks
from paddock_supervisor.pipeline.filters.marks import Marking
from paddock_supervisor.pipeline.filters.masking import Masking
from paddock_supervisor.pipeline.filters.may_have_run import MayHaveRun
from paddock_supervisor.pipeline.filters.methods import OtherMethods
from paddock_supervisor.pipeline.filters.pins import PinnedTools
from paddock_supervisor.pipeline.filters.policy import Policy
from paddock_supervisor.pipeline.filters.rules import Rules
from paddock_supervisor.pipeline.filters.text_blocks import TextBlocks
from paddock_supervisor.pipeline.listings import Listings
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer


def filters_for(
    stored: StoredServer, monitor: Monitor, listings: Listings, calls: CallTable
) -> list[Filter]:
    """Every step runs the filters in this order, so those that refuse precede those that log."""
    record = stored.record
    return [
        *_spans(record, monitor),
        calls,
        Policy(record),
        OtherMethods(stored, monitor),
        *([PinnedTools(record, listings)] if listings.pinned else []),
        ArgumentHeaders(),
        *([LimitRemarks(monitor.denials)] if stored.confinement.has_proxy else []),
        *_file_remarks(stored),
        *([LimitRemarks(GitRefusals(record.spec.name))] if record.run_as == "private" else []),
        *([DeletedFolder(LimitRemarks)] if record.may_follow else []),
        Masking(record, monitor),
        # The last to judge, so that no call is charged or put to an operator only to be refused.
        Rules(stored, calls, monitor.secrets.redactor),
        Marking(stored, monitor, calls.spawn),
        TextBlocks(),
        MayHaveRun(),
        Audit(record, monitor),
    ]


def _file_remarks(stored: StoredServer) -> list[Filter]:
    name, files = stored.record.spec.name, stored.confinement.files
    denials = FileDenials(name, files) if files else None
    if stored.record.package_request:
        return [LimitRemarks(StoreWrites(name, denials))]
    return [LimitRemarks(denials)] if denials else []


def _spans(record: ServerRecord, monitor: Monitor) -> list[Filter]:
    if (provider := tracing.provider()) is None:
        return []
    from paddock_supervisor.pipeline.filters.spans import Spans

    return [Spans(provider, record, monitor)]
