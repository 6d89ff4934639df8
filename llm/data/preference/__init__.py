"""Preference data: pairs of a chosen and a rejected reply, and single replies with a rating."""
