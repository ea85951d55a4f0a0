"""The local back end: processes, with state in a file."""
