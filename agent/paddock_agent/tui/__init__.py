"""`paddock tui`. It knows the daemon through the public client alone."""
