"""From bytes to records, a module for each format. Start at `records.py`."""
