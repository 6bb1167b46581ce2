"""The public families, distributions and products."""
