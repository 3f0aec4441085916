"""Making a harness reach the daemon's servers through Paddock, and in no other way.

`survey` finds the entries in every file that the harness reads, and judges which of them Paddock
serves. `safekeeping` holds back those whose credentials Paddock lacks. `moving` edits the files,
with `leftovers` for stray credentials, and tells what it could not mend.
"""
