"""Checks that a family's functions and hints agree with one another."""

from .conformance import check_family

__all__ = ["check_family"]
