"""Saving and loading a live run, and importing other formats. The importers need no torch."""
