"""Keeps a resource's children as they should be, and reads them back. Start at `family`."""
