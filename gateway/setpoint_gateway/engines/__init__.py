"""The engines of a pool: finding them, following their load, and choosing one."""
