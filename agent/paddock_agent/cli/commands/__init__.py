"""The commands, in modules named after them. `main` lists them, and none imports another."""
