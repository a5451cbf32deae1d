"""Trained models on disk: run folders and packs."""
