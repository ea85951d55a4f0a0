"""Where a model's files come from: the hub, a folder, a volume claim or S3."""

import re
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated

from pydantic import AfterValidator, Field

from setpoint_operator.spec.rules import SUBDOMAIN, ObjectName, cel, described, matching
from setpoint_operator.spec.section import Section
from setpoint_operator.spec.tenancy import SecretKeyRef

_URL = rf"(pvc)://({SUBDOMAIN})(?:/.*)?|(s3)://[a-z0-9][-a-z0-9.]+(?:/.*)?"
_URL_RULE = "must be a Hugging Face id, a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER"
_ENDPOINT, _ENDPOINT_RULE = "https?://[!-~]+", "must be a URL such as https://minio.example.com"
_WORD, _WORD_RULE = "[!-~]+", "must be printable ASCII, with no spaces"


def _check_url(model: str) -> str:
    if "://" in model and (not re.fullmatch(_URL, model) or "/../" in f"{model}/"):
        raise ValueError(_URL_RULE)
    return model


Model = Annotated[
    str,
    Field(
        min_length=1,
        max_length=1024,
        pattern=r"^[^\x00-\x1f]+$",
        json_schema_extra=cel(
            (
                f"!self.contains('://') || self.matches(r'^({_URL})$') && !(self + '/').contains('/../')",
                _URL_RULE,
            )
        ),
    ),
    AfterValidator(_check_url),
]
Word = Annotated[str, described(_WORD, _WORD_RULE, longest=256), matching(_WORD, _WORD_RULE)]
Endpoint = Annotated[
    str, described(_ENDPOINT, _ENDPOINT_RULE, longest=512), matching(_ENDPOINT, _ENDPOINT_RULE)
]


class S3Spec(Section):
    credentials_secret_name: ObjectName | None = None
    """A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. By default, the pod's cloud identity."""
    endpoint: Endpoint | None = None
    """For a store other than AWS."""
    region: Word | None = None
    """The bucket's region. By default us-east-1."""

    def variables(self) -> dict[str, str]:
        settings = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_REGION": self.region}
        return {name: value for name, value in settings.items() if value}


class SourceSpec(Section):
    revision: Word | None = None
    """For the hub: a branch, tag or commit."""
    token_secret_ref: SecretKeyRef | None = None
    """For the hub: the token for a gated or private model."""
    s3: S3Spec | None = None
    """For an s3:// model: how to reach the store."""
    cache_claim_name: ObjectName | None = None
    """A PersistentVolumeClaim that keeps downloads, so that a new pod fetches nothing."""


@dataclass(frozen=True)
class Claim:
    name: str
    folder: str


def claim_of(model: str) -> Claim | None:
    if not model.startswith("pvc://"):
        return None
    name, _, folder = model.removeprefix("pvc://").partition("/")
    return Claim(name, folder.strip("/"))


def is_in_s3(model: str) -> bool:
    return model.startswith("s3://")


def download_name(model: str, source: SourceSpec) -> str:
    """A folder of its own for each S3 model, since several may share a cache."""
    return f"s3-{sha256(repr((model, source.s3 and source.s3.endpoint)).encode()).hexdigest()[:16]}"
