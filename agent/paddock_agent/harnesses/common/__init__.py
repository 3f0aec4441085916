"""What dialects are built from, and what they are handed."""
