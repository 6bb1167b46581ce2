"""Supports, parameter domains and symmetries."""
