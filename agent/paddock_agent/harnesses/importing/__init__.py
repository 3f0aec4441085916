"""From a harness's file to servers: `sources` finds the entries, `entries` reads each one, with
`launch` and `concealing`, and `steps` decides what becomes of it.
"""
