"""Run atheris on each of our parsers. Inputs are kept under .cache/fuzz/ for the next run."""

import argparse
import io
import re
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import atheris

from tests.stress.fuzz.oracle import TARGETS
from tests.support.node import CACHE

PACKAGES = ["paddock_agent", "paddock_supervisor", "paddock_protocol"]

# Atheris names each module that it instruments.
with redirect_stderr(io.StringIO()), atheris.instrument_imports(PACKAGES):
    from tests.stress.fuzz import messages, streams, texts  # noqa: F401

WORDS = (
    *(b"NaN", b"-Infinity", b"1e999", b"-0", b"null", b"true", b"\\ud800", b"\\udc00", b"\\u0000"),
    *(b'"id":', b'"name":', b'"method":', b'"params":', b'"error":', b'"x-mcp-header":'),
    *(b"data:", b"event:", b"id:", b"retry:", b"\r\n", b"\xef\xbb\xbf", b"\xe2\x80\xa8"),
    *(b"/*", b"*/", b"//", b"=?base64?", b"?=", b"Bearer "),
    *(b"Content-Length: ", b"Transfer-Encoding: chunked", b"0\r\n\r\n", b" HTTP/1.1\r\n"),
)


def fuzz(name, seconds):
    """Hands this process to libFuzzer, which ends it."""
    home = CACHE / "fuzz" / name
    (corpus := home / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name].seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in WORDS)
    (home / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {"max_total_time": seconds, "max_len": 4000, "timeout": 10, "print_final_stats": 1}
    flags |= {"dict": home / "words", "artifact_prefix": f"{home}/"}
    arguments = [f"-{flag}={value}" for flag, value in flags.items()]
    atheris.Setup([name, *arguments, str(corpus)], TARGETS[name].check)
    atheris.Fuzz()


def passes(name, seconds):
    command = [
        sys.executable,
        "-m",
        "tests.stress.fuzz",
        name,
        f"--seconds={seconds}",
        "--in-process",
    ]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = run.stdout.decode(errors="replace")
    if run.returncode:
        print(
            f"{name}: FAILED",
            *re.findall(r"^(?!#|INFO|WARNING|stat::).+", output, re.M),
            sep="\n  ",
        )
    else:
        inputs = int(re.search(r"number_of_executed_units: (\d+)", output)[1])
        print(f"{name}: {inputs:,} inputs", flush=True)
    return not run.returncode


parser = argparse.ArgumentParser(prog="python -m tests.stress.fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
parser.add_argument("--seconds", type=int, default=30, help="for each target")
parser.add_argument("--replay", type=Path, metavar="FILE", help="run TARGET on this input alone")
parser.add_argument("--in-process", action="store_true", help="show libFuzzer's output for TARGET")
options = parser.parse_args()
names = options.targets or list(TARGETS)
if unknown := set(names).difference(TARGETS):
    parser.error(f"there is no target {unknown.pop()}; choose from {', '.join(TARGETS)}")
if (options.replay or options.in_process) and len(names) != 1:
    parser.error("--replay and --in-process take one target")
if options.replay:
    TARGETS[names[0]].check(options.replay.read_bytes())
elif options.in_process:
    fuzz(names[0], options.seconds)
else:
    failed = [name for name in names if not passes(name, options.seconds)]
    print(f"{len(names) - len(failed)} passed, {len(failed)} failed")
    sys.exit(bool(failed))
