"""The agent package's entry point: changes, the lifecycle lock, and the table of servers."""
