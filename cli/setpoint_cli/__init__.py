"""The `setpoint` command: parses, prints and delegates."""
