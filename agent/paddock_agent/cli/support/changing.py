"""How a command changes configuration: a dry run, consent to what would be lost, and one write."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Invocation, yes_option
from paddock_agent.cli.support.options import option_group
from paddock_agent.client import PaddockError
from paddock_agent.frontend.wording import consequence_in_words, sentence
from paddock_protocol.config import Consequence, MergePatch, Preview, ServerConfig

_ATTEMPTS: Final = 5
_WARNINGS: Final = (
    *("cannot_start", "credentials_missing", "secret_exposed"),
    *("host_not_allowed", "host_outside_baseline"),
)

change_options: Final = option_group(
    click.option("--dry-run", is_flag=True, help="Only show what would happen."), yes_option
)


class ChangeResult(NamedTuple):
    before: ServerConfig
    after: ServerConfig
    differs: bool

    @property
    def adverb(self) -> str:
        """The word for a report such as "git is now enabled"."""
        return "now" if self.differs else "already"


def change_server(
    cli: Invocation,
    server: str,
    patch_for: Callable[[ServerConfig], MergePatch],
    extra: Sequence[Consequence] = (),
    *,
    intent: Sequence[str] = (),
) -> ChangeResult:
    """Patch a server. If someone else changes it meanwhile, start again from their change.

    `extra` are consequences that the daemon cannot know of. A dry run prints `intent` first.
    """
    attempts = itertools.count(1)
    while True:
        before = cli.config(server)
        patch = patch_for(before) | {"etag": before.etag}
        try:
            preview = cli.client.preview_patch(before.id, patch)
            with confirming(cli, [*preview.consequences, *extra], intent):
                after = cli.client.patch_config(before.id, patch)
            # The etag does not cover the values of secrets.
            return ChangeResult(before, after, after.etag != before.etag or "material" in patch)
        except PaddockError as error:
            if error.code != "mcp_revision_conflict" or next(attempts) == _ATTEMPTS:
                raise
        server = before.id


@contextlib.contextmanager
def confirming(
    cli: Invocation, consequences: list[Consequence], intent: Sequence[str] = ()
) -> Iterator[None]:
    """Ask about the losses before the write in the block, and print the other consequences after.

    With --dry-run, print all the consequences and end the command without running the block.
    """
    if cli.dry_run:
        lines = [sentence(consequence_in_words(each)) for each in consequences]
        cli.report(Preview(consequences), "\n".join([*intent, *lines, "Nothing was changed."]))
        raise click.exceptions.Exit
    asked = [each for each in consequences if each.confirm and not cli.yes]
    cli.confirm(*map(consequence_in_words, asked))
    yield
    if not cli.as_json:
        # These read best after the command's own report, so they are printed as it ends.
        cli.resources.callback(show_consequences, [c for c in consequences if c not in asked])


def show_consequences(consequences: Sequence[Consequence]) -> None:
    for each in consequences:
        if each.confirm or each.code in _WARNINGS:
            output.warn(consequence_in_words(each))
        else:
            output.note(sentence(consequence_in_words(each)))
