"""The ResNet: its description, weights, self-attention and fast form."""
