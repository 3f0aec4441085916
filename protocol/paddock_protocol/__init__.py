"""Paddock's types and pure functions. Nothing here does I/O."""

__version__ = "0.3.0"
