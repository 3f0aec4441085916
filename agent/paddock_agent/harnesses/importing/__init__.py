"""From a harness's file to servers: `sources` finds the entries, `entries` reads each one, and
`steps` decides what becomes of it.
"""
