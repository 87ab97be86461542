"""The prefix cache's copy on disk, which outlives the process. docs/caching.md describes the folder.

Its unit is the *piece*: one FULL page, one WINDOW page or one snapshot, in a file of its own. The engine's thread never
touches the disk. It only says which pages to write (write_behind.py) and provides those to read into (loads.py).
"""
