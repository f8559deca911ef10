"""A token store as the documents and blocks that training reads. NumPy only."""
