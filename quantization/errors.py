"""The error that this package raises for a problem that the user can fix."""


class QuantizationError(ValueError):
    """A model, a recipe or a file cannot be used as it is. The message names the way out."""
