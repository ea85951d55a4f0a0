"""Safe changes: a revision is checked, tried as a canary, and promoted or rolled back. Start at `steps`."""
