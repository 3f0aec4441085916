"""Bounded buffers, lines, files and masking. Nothing here knows of a server."""
