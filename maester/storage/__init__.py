"""Objects in buckets and on the hub, which the rest of Maester reads as it does files.

- `paths.py` has `path_of`, which gives a `Path` or an `ObjectPath` with the same methods.
- `catalog.py` lists objects, and remembers each one's size and version.
- `ranges.py` fetches ranges of that version in the background, and caches them.
- `transfers.py` copies whole files.
- `services.py` calls each service's client, and `retrying.py` repeats the calls that fail.
"""
