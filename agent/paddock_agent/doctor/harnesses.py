"""Findings about the harnesses' own files."""

import shlex
from collections.abc import Iterator

from paddock_agent.doctor.finding import Finding
from paddock_agent.harnesses.common.place import Place
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.registering.survey import direct_entries
from paddock_agent.harnesses.table import HARNESSES


def findings(place: Place) -> Iterator[Finding]:
    for name, harness in HARNESSES.items():
        try:
            entries = direct_entries(harness, place)
        except ConfigError as error:
            problem = f"The files of {harness.title} could not be examined: {error}"
            yield Finding("harness_unread", problem, "sudo paddock doctor  # or repair the file")
            continue
        for path in dict.fromkeys(each.file.path for each in entries):
            names = ", ".join(each.name for each in entries if each.file.path == path)
            problem = f"{harness.title} reaches {names} without Paddock, as {path} says."
            mend = f"paddock import {shlex.quote(str(path))} && paddock harness {name} --replace"
            yield Finding("harness_bypass", problem, mend)
