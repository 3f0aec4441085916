"""`completion`."""

import click
from click.shell_completion import get_completion_class

from paddock_agent.cli.support.invocation import Invocation, command


@command(
    "completion",
    examples=[
        'eval "$(paddock completion bash)"',
        "paddock completion fish > ~/.config/fish/completions/paddock.fish",
    ],
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(cli: Invocation, shell: str) -> None:
    """Print the script that sets up tab completion."""
    kind = get_completion_class(shell)
    assert kind
    root = click.get_current_context().find_root().command
    script = kind(root, {}, "paddock", "_PADDOCK_COMPLETE").source()
    cli.report(script, script)
