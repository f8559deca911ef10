"""Normalises text and splits it into words, for training and encoding alike."""
