"""The screens on which something is typed."""
