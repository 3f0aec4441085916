"""Bounded buffers, lines, HTTP/1.1, files, tasks and masking. Nothing here knows of a server."""
