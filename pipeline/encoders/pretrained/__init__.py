"""Frozen pretrained transformers: read once from a checkpoint, then run from plain tensors."""
