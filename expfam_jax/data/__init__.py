"""The data arguments of a call: reading, alignment by label, and validation."""
