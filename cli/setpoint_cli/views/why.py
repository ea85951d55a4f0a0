"""From a gateway's outcome and its engine's records to an account of one request's time."""

from datetime import UTC, datetime
from typing import Any

_PARTS = {
    "gatewayQueue": "Gateway's queue",
    "engineQueue": "Engine's queue",
    "prompt": "Prompt",
    "output": "Output",
    "other": "Elsewhere",
}
_REASONS = {
    "overloaded": "the engines were full, and its wait would have been too long",
    "no_engine": "no engine was ready",
    "wake_timeout": "no engine became ready within autoscaling.wakeTimeout",
    "adapter_not_loaded": "its adapter wasn't loaded",
    "engine_failed": "each engine that it was given failed, or went away",
    "engine_refused": "each engine that it was given turned it away",
    "rate_limit_exceeded": "its tenant was at a limit",
    "model_not_found": "its model isn't served here",
    "invalid_request": "the gateway found it invalid",
}


def breakdown(found: dict[str, Any]) -> dict[str, Any]:
    """The parts add up to the total. One that no record shows is None, and falls under another."""
    outcome, records = found["outcome"], found["records"]
    arrival, end = outcome["arrival"], outcome["end"] or found["now"]
    parts: dict[str, float | None] = dict.fromkeys(_PARTS)
    parts["gatewayQueue"] = (outcome["dispatch"] or end) - arrival
    # Of several choices, the slowest is the one that was waited for.
    if record := max(records, key=lambda each: each["latency"], default=None):
        first_token = record["latency"] if record["first_token"] is None else record["first_token"]
        never_ran = "queued" in record and record["queued"] is None and not record["output_tokens"]
        parts["engineQueue"] = queued = first_token if never_ran else record.get("queued")
        parts |= {"prompt": first_token - (queued or 0), "output": record["latency"] - first_token}
    elif outcome["first_token"]:
        parts |= {
            "prompt": outcome["first_token"] - outcome["dispatch"],
            "output": end - outcome["first_token"],
        }
    parts["other"] = max(0, end - arrival - sum(filter(None, parts.values())))
    gaps = [gap for each in records for gap in each["gaps_ms"]]
    return {
        "id": outcome["id"],
        "clientId": outcome["client_id"],
        "time": f"{datetime.fromtimestamp(found['time'], UTC):%Y-%m-%dT%H:%M:%SZ}",
        "deployment": found["deployment"],
        **{name: outcome[name] for name in ("model", "tenant", "engine", "ending")},
        "reason": outcome.get("reason"),
        **{f"{kind}Tokens": outcome[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")},
        "seconds": {"total": round(end - arrival, 4)}
        | {name: None if each is None else round(each, 4) for name, each in parts.items()},
        "hasEngineRecord": bool(records),
        "preemptions": sum(each.get("preemptions", 0) for each in records)
        if record and "preemptions" in record
        else None,
        "longestGapSeconds": max(gaps) / 1000 if gaps else None,
        "trial": next(filter(None, (each.get("lease") for each in records)), None),
    }


def describe(account: dict[str, Any]) -> str:
    seconds = account["seconds"]
    whose = [
        f"{name} {account[name]}" for name in ("deployment", "model", "tenant", "engine") if account[name]
    ]
    ending = f"ended {account['ending']} after" if account["ending"] else "is still open after"
    lines = [
        f"Request {account['clientId'] or account['id']} came at {account['time']}, "
        f"and {ending} {_time(seconds['total'])}.",
        f"  {', '.join(whose)}",
        "",
    ]
    known = {name: seconds[name] for name in _PARTS if seconds[name] is not None}
    notes = _notes(account)
    for name, each in known.items():
        share = each / seconds["total"] if seconds["total"] else 0
        lines.append(f"  {_PARTS[name]:<16}{_time(each):>9}{share:>6.0%}  {notes.get(name, '')}".rstrip())
    lines.append("")
    if account["hasEngineRecord"]:
        gap, preemptions = account["longestGapSeconds"], account["preemptions"]
        lines += [
            f"  {'Preemptions':<16}{'unknown' if preemptions is None else preemptions:>9}",
            f"  {'Longest gap':<16}{'none' if gap is None else _time(gap):>9}",
            f"  {'Trial in force':<16}{account['trial'] or 'none':>9}",
        ]
    elif account["engine"]:
        lines.append("  Its engine has gone, or has no record of it: it is open, was refused, or is too old.")
    else:
        lines.append("  It reached no engine.")
    if reason := account["reason"]:
        return "\n".join([*lines, "", f"It wasn't served because {_REASONS.get(reason, reason)} ({reason})."])
    return "\n".join([*lines, "", f"The largest part: {_PARTS[max(known, key=known.__getitem__)].lower()}."])


def _notes(account: dict[str, Any]) -> dict[str, str]:
    notes = {"other": "network, parsing, or a client that reads slowly" if account["hasEngineRecord"] else ""}
    if account["promptTokens"] is not None:
        notes["prompt"] = f"{_tokens(account['promptTokens'])}, {account['cachedTokens']:,} of them cached"
        notes["output"] = _tokens(account["outputTokens"])
    if account["seconds"]["engineQueue"] is None:
        notes["prompt"] = "; ".join(filter(None, [notes.get("prompt"), "includes the engine's queue"]))
    return notes


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"
