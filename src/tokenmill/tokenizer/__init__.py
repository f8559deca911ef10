"""Loads, checks, runs, saves and exports tokenizers."""
