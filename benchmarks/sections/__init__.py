"""The sections of the benchmark. Each module here is one, and is found by its name.

Its docstring's first line is its heading. Its `measure(options)` yields paragraphs and tables of
Markdown, and any `report.Target`, which only the terminal shows. `options.rounds` says how often
to repeat; at the default of 3, a section should take no more than a minute.
"""

import importlib
import pkgutil

_FIRST = ["no_gateway", "peers", "scaling"]
_FOUND = sorted(module.name for module in pkgutil.iter_modules(__path__))

NAMES = [*_FIRST, *(name for name in _FOUND if name not in _FIRST)]


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
