"""Reads files, datasets and iterables as batches of UTF-8 text."""
