"""From files to pixels. Nothing here loads a network, or torch."""
