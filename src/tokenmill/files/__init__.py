"""Files that appear whole, local and remote folders, locks, and direct writes."""
