"""Loads, assembles, checks, runs, saves and exports tokenizers."""
