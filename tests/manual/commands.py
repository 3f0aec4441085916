"""docs/commands.md, from the commands' own help."""

import inspect
import re
import textwrap

import click

from paddock_agent.cli.commands.doctor import doctor
from paddock_agent.cli.main import SECTIONS, paddock
from paddock_agent.cli.support.credentials import SOURCES
from paddock_agent.doctor import FINDINGS
from tests.manual.markdown import GENERATED, document, flat, table

SHARED_OPTIONS = ("--json", "--help")
# What click adds in brackets.
IN_WORDS = {
    r"\[env var: \w+\]|env var: \w+; ": "",
    r"; (?=\d+<=x)": "] [",
    r"\[(\d+)<=x<=(\d+)\]": r"From \1 to \2.",
    r"\[x>=(\d+)\]": r"At least \1.",
    r"\[default: (.*?)\]": r"Default: \1.",
}


def page():
    root = click.Context(paddock, info_name="paddock")
    blocks = [
        "# Commands",
        GENERATED,
        "`paddock --help` and `paddock COMMAND --help` print the same.",
        *map(_paragraph, [*inspect.cleandoc(paddock.help).split("\n\n")[1:], SOURCES]),
    ]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            command = paddock.get_command(root, name)
            blocks += _section(click.Context(command, root, name))
    return document(*blocks)


def _section(context):
    command = context.command
    usage = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
    examples = textwrap.dedent((command.epilog or "").partition("Examples:\n")[2]).strip()
    return [
        f"### {context.info_name}",
        f"`{' '.join([context.command_path, *usage])}`",
        *map(_paragraph, inspect.cleandoc(command.help.replace(SOURCES, "")).strip().split("\n\n")),
        table(["Option", "Meaning"], _options(context)),
        examples and f"```sh\n{examples}\n```",
        table(["Finding", "Severity", "Meaning"], _findings()) if command is doctor else "",
    ]


def _findings():
    return ((f"`{code}`", *kind) for code, kind in FINDINGS.items())


def _paragraph(text):
    if text.startswith("\b"):
        return f"```text{text[1:]}\n```"
    return textwrap.fill(flat(text), 100, break_on_hyphens=False)


def _options(context):
    serves = context.info_name == "serve"
    for option in context.command.params:
        shared = option.opts[0] in SHARED_OPTIONS or (option.name == "runtime_dir" and not serves)
        if isinstance(option, click.Option) and not shared and not option.hidden:
            spelling, meaning = option.get_help_record(context)
            for pattern, words in IN_WORDS.items():
                meaning = re.sub(pattern, words, meaning)
            yield f"`{spelling}`", meaning
