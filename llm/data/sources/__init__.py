"""Finds the files or hub data sets that a name stands for, and the split that each belongs to."""
