"""Tensors in, logits out.

Shapes: `B` questions, `I` images, `G` questions on one image, `K` locations, `N` words,
`C` channels, `T` real words in a batch, `H` hidden units.
"""
