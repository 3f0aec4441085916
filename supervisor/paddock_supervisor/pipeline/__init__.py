"""The one way of a call: a record for each request, and the filters that it passes."""
