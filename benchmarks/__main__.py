"""Measure Paddock on loopback, and print the results as Markdown."""

import argparse
import os
import resource
import sys
import time

from benchmarks import page, report, sections
from benchmarks.comparison import PARTS
from benchmarks.subjects import SUBJECTS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "sections", nargs="*", metavar="SECTION", help=f"all, or some of: {', '.join(sections.NAMES)}"
)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--write", action="store_true", help=f"put the results in {page.PATH.name}")
of_peers = parser.add_argument_group("for the section peers")
of_peers.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
of_peers.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
options = parser.parse_args()
if unknown := set(options.sections).difference(sections.NAMES):
    parser.error(f"there is no section {min(unknown)}; there are {', '.join(sections.NAMES)}")
if options.rounds < 1:
    parser.error("--rounds must be at least 1")
is_whole = (set(options.subjects), set(options.parts)) == (set(SUBJECTS), set(PARTS))
if options.write and (options.sections or not is_whole):
    parser.error("--write needs every section, subject and part, since the page shows one run")
if os.geteuid() != 0 and (options.sections != ["peers"] or "idle" in options.parts):
    parser.error("only root can read the daemon's memory; try peers --parts calls latency large")

# A thousand sessions need more descriptors than the usual soft limit gives.
_, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))

targets, shown = [], {}
for name in options.sections or sections.NAMES:
    section, began = sections.load(name), time.monotonic()
    heading = section.__doc__.partition("\n")[0].removesuffix(".")
    found = list(section.measure(options))
    targets += [each for each in found if isinstance(each, report.Target)]
    results = "\n\n".join(each for each in found if each and isinstance(each, str))
    print(f"## {heading}\n\n{results}\n", flush=True)
    print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    shown[name] = heading, results
if options.write:
    text = page.filled(page.PATH.read_text(), "machine", "The machine", report.machine())
    for name, (heading, results) in shown.items():
        text = page.filled(text, name, heading, results)
    page.PATH.write_text(text)
print(report.verdicts(targets))
