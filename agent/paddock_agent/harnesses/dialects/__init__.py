"""A module for each harness. None imports another."""
