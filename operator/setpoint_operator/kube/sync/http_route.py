"""Reads an HTTPRoute's status. The API server takes a route that no Gateway will."""

from setpoint_operator.control.workloads import Route
from setpoint_operator.kube.objects.common import Object

_VERDICTS = ("Accepted", "ResolvedRefs", "Reconciled")  # the last is GKE's
_TIMEOUTS_REMEDY = " Set gateway.httpRoute.timeouts: false, or httpRoute.timeouts on an LLMGateway."


def standing_of(route: Object) -> Route:
    parents, generation = route.get("status", {}).get("parents", []), route["metadata"].get("generation")
    verdicts = [
        (parent["parentRef"]["name"], each)
        for parent in parents
        for each in parent.get("conditions", [])
        if each["type"] in _VERDICTS and each.get("observedGeneration", generation) == generation
    ]
    for name, verdict in verdicts:
        if verdict["status"] == "False":
            message = f"Gateway {name} refuses the HTTPRoute: {verdict.get('message') or verdict['reason']}"
            return Route(
                "False", verdict["reason"], message + _TIMEOUTS_REMEDY * ("timeout" in message.lower())
            )
    accepting = {name for name, each in verdicts if (each["type"], each["status"]) == ("Accepted", "True")}
    if silent := sorted({each["name"] for each in route["spec"]["parentRefs"]} - accepting):
        return Route(
            "Unknown", "Pending", f"These Gateways haven't accepted the HTTPRoute: {', '.join(silent)}."
        )
    return Route("True", "Accepted", "Every Gateway has accepted the HTTPRoute.")
