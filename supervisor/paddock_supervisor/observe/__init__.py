"""What is seen of the servers: the audit trail, metrics and logs."""
