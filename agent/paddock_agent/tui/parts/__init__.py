"""What the panes and forms are built from."""
