"""The token store, and the blocks and exports made from it."""
