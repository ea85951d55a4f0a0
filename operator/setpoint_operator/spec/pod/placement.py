"""Tolerations, affinity and spread, as in a Pod. Typed, so that a misspelt field is named."""

from typing import Annotated, Literal

from pydantic import Field

from setpoint_operator.spec.rules import LabelKey, LabelValue, ObjectName
from setpoint_operator.spec.section import Section

Weight = Annotated[int, Field(ge=1, le=100, strict=True)]


class Toleration(Section):
    key: LabelKey | None = None
    """The taint's key. With none, and the operator Exists, every taint matches."""
    operator: Literal["Equal", "Exists"] | None = None
    """How the value is compared. By default Equal."""
    value: LabelValue | None = None
    """The taint's value, for Equal."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute", ""] | None = None
    """The effect to tolerate. By default, all."""
    toleration_seconds: Annotated[int, Field(strict=True)] | None = None
    """For NoExecute, how long the pod may stay. By default, for ever."""


class NodeRequirement(Section):
    key: str
    """The node's label or field."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    """How it is compared with the values."""
    values: list[str] | None = None
    """What it is compared with."""


class NodeTerm(Section):
    match_expressions: list[NodeRequirement] | None = None
    """Requirements on the node's labels. All must hold."""
    match_fields: list[NodeRequirement] | None = None
    """Requirements on the node's fields. All must hold."""


class NodeTerms(Section):
    node_selector_terms: list[NodeTerm]
    """One of these must hold."""


class PreferredNodes(Section):
    weight: Weight
    """How much this counts, from 1 to 100."""
    preference: NodeTerm
    """The nodes to prefer."""


class NodeAffinity(Section):
    required_during_scheduling_ignored_during_execution: NodeTerms | None = None
    """What a node must be."""
    preferred_during_scheduling_ignored_during_execution: list[PreferredNodes] | None = None
    """What a node should be."""


class LabelRequirement(Section):
    key: str
    """The label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How it is compared with the values."""
    values: list[str] | None = None
    """What it is compared with."""


class LabelSelector(Section):
    match_labels: dict[str, LabelValue] | None = None
    """Labels that must all be there."""
    match_expressions: list[LabelRequirement] | None = None
    """Requirements that must all hold."""


class PodTerm(Section):
    topology_key: LabelKey
    """The node label whose value counts as one domain, such as kubernetes.io/hostname."""
    label_selector: LabelSelector | None = None
    """The other pods."""
    namespaces: list[ObjectName] | None = None
    """Where those pods are. By default, in this namespace."""
    namespace_selector: LabelSelector | None = None
    """More namespaces, by their labels."""
    match_label_keys: list[LabelKey] | None = None
    """Labels in which those pods must equal this one."""
    mismatch_label_keys: list[LabelKey] | None = None
    """Labels in which those pods must differ from this one."""


class PreferredPods(Section):
    weight: Weight
    """How much this counts, from 1 to 100."""
    pod_affinity_term: PodTerm
    """The pods, and what counts as near them."""


class PodAffinity(Section):
    required_during_scheduling_ignored_during_execution: list[PodTerm] | None = None
    """Terms that must all hold."""
    preferred_during_scheduling_ignored_during_execution: list[PreferredPods] | None = None
    """Terms that should hold."""


class Affinity(Section):
    node_affinity: NodeAffinity | None = None
    """The nodes to run on."""
    pod_affinity: PodAffinity | None = None
    """The pods to run near."""
    pod_anti_affinity: PodAffinity | None = None
    """The pods to keep away from."""


class TopologySpread(Section):
    max_skew: Annotated[int, Field(ge=1, le=1024, strict=True)]
    """The most that the counts of pods in two domains may differ by."""
    topology_key: LabelKey
    """The node label whose value counts as one domain, such as topology.kubernetes.io/zone."""
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"]
    """What happens to a pod that would break it."""
    label_selector: LabelSelector | None = None
    """The pods to count. By default, the others like this one."""
    match_label_keys: list[LabelKey] | None = None
    """Labels in which those pods must equal this one."""
    min_domains: Annotated[int, Field(ge=1, le=1024, strict=True)] | None = None
    """For DoNotSchedule, the fewest domains to spread over."""
    node_affinity_policy: Literal["Honor", "Ignore"] | None = None
    """Whether only nodes that the pod may run on count. By default Honor."""
    node_taints_policy: Literal["Honor", "Ignore"] | None = None
    """Whether only nodes whose taints it tolerates count. By default Ignore."""
