"""A small drawn data set, taken through the three stages."""
