class TraceError(ValueError):
    """Its message names the cause, and is written to be shown as it is."""
