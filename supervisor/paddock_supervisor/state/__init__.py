"""What is stored: the database, the mirror, and the records in them."""
