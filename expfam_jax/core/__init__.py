"""A family's specification, bound parameters and bijectors."""
