"""Counts distinct words exactly, in bounded memory."""
