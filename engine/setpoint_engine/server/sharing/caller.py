"""What a request's headers say of who sent it. A gateway sets them, and they overrule the body."""

import re
from dataclasses import dataclass
from typing import Self

from starlette.datastructures import Headers

from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.wire import GATEWAY_HEADER, PRIORITY_HEADER, TENANT_HEADER

_PRIORITIES_PER_CLASS = 2  # a gateway tells apart the tenants of a class that are within their share
_LOWEST_RANK = 3


@dataclass(frozen=True)
class Caller:
    is_gateway: bool = False
    tenant: str = ""
    priority: int | None = None

    @classmethod
    def of(cls, headers: Headers) -> Self:
        priority = headers.get(PRIORITY_HEADER)
        if priority is not None and not re.fullmatch("[0-9]{1,9}", priority):
            raise RequestError("the header X-Setpoint-Priority must be a whole number of at least 0")
        return cls(
            GATEWAY_HEADER in headers,
            headers.get(TENANT_HEADER, ""),
            None if priority is None else int(priority),
        )

    @property
    def rank(self) -> int:
        """Of its class, from 0 for the best."""
        return min((self.priority or 0) // _PRIORITIES_PER_CLASS, _LOWEST_RANK)

    def cache_salt(self, asked: str) -> str:
        """No header can hold a line end, so no choice of salt reaches another tenant's prefixes."""
        return f"{self.tenant}\n{asked}"
