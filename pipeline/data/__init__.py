"""From a data set and its pictures to splits and batches."""
