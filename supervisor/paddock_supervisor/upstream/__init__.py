"""A server's side: connecting, routing its messages, and its listings."""
