def is_within(stored, read):
    """Whether all that was stored is there. A later release may add fields."""
    if isinstance(stored, dict):
        return all(name in read and is_within(each, read[name]) for name, each in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(is_within, stored, read))
    return stored == read
