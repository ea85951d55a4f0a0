"""Short names for content. They are stored in status and in annotations, so they must not change."""

import json
from hashlib import sha256


def digest_of(content: object) -> str:
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
