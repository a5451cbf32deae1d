"""Filling a store from pictures."""
