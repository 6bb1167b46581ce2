"""Conversion, labels and validation of the arguments that users pass."""
