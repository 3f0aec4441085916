"""Files and their syntaxes. Nothing here knows what a server is."""
