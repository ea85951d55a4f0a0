"""Who waits, who goes next, and who is shed. Start at `dispatcher`."""
