"""A run: its folder, and answering with its model."""
