"""How many tokens each of a request's `hash_ids` stands for."""

import math
from collections.abc import Sequence

from setpoint_tuner.traces.errors import TraceError
from setpoint_tuner.workload import Arrival

USUAL_SPAN = 512  # Mooncake's


def span_of(requests: Sequence[Arrival]) -> int:
    """The ids cover a prompt, but for a last block that is part full, which may have one or not."""
    counts = {(each.prompt_tokens, len(each.prefix)) for each in requests}
    least, short = max((tokens // (ids + 1) + 1, (tokens, ids)) for tokens, ids in counts)
    most, long = min(
        ((tokens - 1) // (ids - 1) if ids > 1 else math.inf, (tokens, ids)) for tokens, ids in counts
    )
    covering = max(math.ceil(tokens / ids) for tokens, ids in counts)
    # A lone id for each prompt could as well name only its start.
    others = [] if most == math.inf else [*(2**power for power in range(16, -1, -1)), covering, int(most)]
    for span in (USUAL_SPAN, *others):
        if least <= span <= most:
            return span
    shown = " and ".join(f"{ids:,} for {tokens:,} tokens" for tokens, ids in dict.fromkeys([short, long]))
    raise TraceError(
        f"its hash_ids ({shown}) don't show how many tokens each stands for; add a block_size column"
    )
