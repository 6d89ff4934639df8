"""What Sculler knows about each model family, as plain data that every other package reads.

To add a family, add a row to `table.py`. `spec.py` explains each field.
"""
