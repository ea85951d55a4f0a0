"""Writes a JSON schema as a Lark grammar, which allows a valid value however it is spelled.

llguidance's own translation fixes the order of keys, and forbids most escapes and exponents. A model that
wrote one of those would be steered to its second choice, and that would be served as data.
"""
