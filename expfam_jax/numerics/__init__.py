"""Numerical routines that contain no statistics."""
