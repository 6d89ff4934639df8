"""Reads a row's values as a conversation, whichever trainer's keys the row uses."""
