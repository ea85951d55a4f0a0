"""What a container asks of its node."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from setpoint_operator.spec.rules import cel
from setpoint_operator.spec.section import Section
from setpoint_operator.spec.units import Quantity, amount

GPU = "nvidia.com/gpu"
ANY_GPU = (GPU, "nvidia.com/mig-")  # as starts of names: a whole one, a shared one or a slice
OTHER_ACCELERATORS = (
    *("amd.com/", "gpu.intel.com/", "habana.ai/", "google.com/tpu"),
    *("aws.amazon.com/neuron", "huawei.com/Ascend"),
)

_RESOURCE = "cpu|memory|ephemeral-storage|hugepages-.+|.+/.+"
_RESOURCE_RULE = "must name cpu, memory, ephemeral-storage or a vendor/resource"
_MEMORY_RULE = "must give memory a unit such as Mi or Gi"


def _check_resources(quantities: dict[str, str | int]) -> dict[str, str | int]:
    for name in quantities:
        if not re.fullmatch(_RESOURCE, name):
            raise ValueError(f"{_RESOURCE_RULE}, not {name[:64]!r}")
    if amount(quantities.get("memory", "1Mi")) < amount("1Mi"):
        raise ValueError(f"{_MEMORY_RULE}; {quantities['memory']} is under 1Mi")
    return quantities


Quantities = Annotated[
    dict[str, Quantity],
    Field(
        max_length=16,
        json_schema_extra=cel(
            (f"self.all(name, name.matches(r'^({_RESOURCE})$'))", _RESOURCE_RULE),
            (
                "!('memory' in self) || !quantity(string(self['memory'])).isLessThan(quantity('1Mi'))",
                _MEMORY_RULE,
            ),
        ),
    ),
    AfterValidator(_check_resources),
]


class Resources(Section):
    requests: Quantities = Field({})
    """As in a Pod."""
    limits: Quantities = Field({})
    """As in a Pod. nvidia.com/gpu or a MIG slice asks for GPUs. Locally, memory and cpu limit our engine."""

    @property
    def gpus(self) -> int:
        return sum(int(amount(count)) for name, count in self.limits.items() if name.startswith(ANY_GPU))

    @property
    def has_accelerator(self) -> bool:
        return bool(self.gpus) or self.has_other_accelerator

    @property
    def has_other_accelerator(self) -> bool:
        """One that no default image can use."""
        return any(
            name.startswith(OTHER_ACCELERATORS) and amount(count) for name, count in self.limits.items()
        )
