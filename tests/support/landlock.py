"""An older Landlock than this machine's, for a daemon in a `Sandbox`."""

from pathlib import Path

from paddock_supervisor.process.keeper import landlock

_ASKS = "return kernel.syscall(_CREATE_RULESET, 0, 0, _ASK_VERSION)"


def kernel_abi():
    return landlock._version()


def held_at(abi, folder):
    """`mounts` under which the daemon and its keepers are told that the kernel has this ABI.

    The kernel keeps the rules of each older ABI for programs that ask for no more than those.
    """
    source = Path(landlock.__file__).read_text()
    assert _ASKS in source
    older = folder / f"landlock_{abi}.py"
    older.write_text(source.replace(_ASKS, f"return min({abi}, {_ASKS.removeprefix('return ')})"))
    older.chmod(0o644)
    return {landlock.__file__: older}
