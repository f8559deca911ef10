"""Chooses documents by their content: deduplicating, decontaminating and searching."""
