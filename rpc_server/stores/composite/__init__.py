"""Arrays that the server presents as files of rows: shards, rows with gaps, and chunks that it decodes.

Read `registry.py` first. `shards.py` finds each file's rows, and `in_place.py` or `decoded.py` serves them.
"""
