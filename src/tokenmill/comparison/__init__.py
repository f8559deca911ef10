"""Several tokenizers on one corpus: measuring them, and showing the result as a table or a page."""
