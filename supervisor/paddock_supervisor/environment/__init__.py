"""The one door: changes, the lifecycle lock, and the table of servers."""
