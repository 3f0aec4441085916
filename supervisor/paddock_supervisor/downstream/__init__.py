"""A harness's side: its session, the session's set-up, and what it wants to be told."""
