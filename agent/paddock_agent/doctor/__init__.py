"""Finds what, in a set-up, lets the agent reach a credential or get round the policy."""
