"""Plumbing with no VQA in it: messages, files, tensors, the hub and devices."""
