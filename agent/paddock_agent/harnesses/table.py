"""Every harness that Paddock knows."""

from typing import Final

from paddock_agent.harnesses.dialects import claude, codex, cursor, gemini, opencode, others, vscode
from paddock_agent.harnesses.interface import Dialect, Harness

# The order shows only where a file mixes their spellings.
DIALECTS: Final[tuple[Dialect, ...]] = (
    vscode.VsCode(),
    gemini.GeminiCli(),
    codex.Codex(),
    claude.ClaudeCode(),
    opencode.Opencode(),
    cursor.Cursor(),
    others.Others(),
)

HARNESSES: Final = {each.name: each for each in DIALECTS if isinstance(each, Harness)}
