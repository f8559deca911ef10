"""Splits text by regular expressions."""
