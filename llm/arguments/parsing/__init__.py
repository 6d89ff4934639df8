"""Reads config files and command lines into the argument dataclasses."""
