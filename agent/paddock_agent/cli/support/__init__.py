"""What commands are built from. Nothing here declares a command."""
