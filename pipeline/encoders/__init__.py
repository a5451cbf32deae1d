"""From pictures to features of (images, locations, channels)."""
