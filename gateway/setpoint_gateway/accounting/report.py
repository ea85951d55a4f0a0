"""The ledger as rows, each with its share of what its engines cost that day. Pure."""

from collections import Counter
from typing import Any

from setpoint_gateway.accounting.store import Books


def rows_of(books: Books) -> list[dict[str, Any]]:
    """A share goes by prompt and output tokens together, as quotas do."""
    in_all = Counter[tuple[str, str]]()
    for account, used in books.usage.items():
        in_all[account.day, account.deployment] += used.tokens
    rows = []
    for account, used in sorted(books.usage.items()):
        cost, tokens = (each.get((account.day, account.deployment)) for each in (books.costs, in_all))
        rows.append(
            {
                "day": account.day,
                "tenant": account.tenant,
                "model": account.model,
                "requests": used.requests,
                "promptTokens": used.prompt_tokens,
                "cachedTokens": used.cached_tokens,
                "outputTokens": used.output_tokens,
                "cost": round(cost * used.tokens / tokens, 6) if cost is not None and tokens else None,
            }
        )
    return rows
