"""Writes the generated pages of the manual: `make docs`."""

from tests.manual import commands, recipes, routes
from tests.support.paths import CHECKOUT
from tests.unit.agent.toolsets import reference as toolsets

PAGES = {
    CHECKOUT / "docs/commands.md": commands.page,
    CHECKOUT / "docs/recipes.md": recipes.page,
    CHECKOUT / "docs/routes.md": routes.page,
    toolsets.PAGE: toolsets.current_page,
}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page())
