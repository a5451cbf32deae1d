"""Question files of every supported kind, read into one Arrow table."""
