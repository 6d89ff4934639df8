"""Runs many jobs from one file: it plans them, checks them, and gives each a process."""
