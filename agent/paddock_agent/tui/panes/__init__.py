"""The tabs of the two main screens."""
