"""The token store: its manifest, and building, writing and reading it."""
