"""MERGED: a new package."""
