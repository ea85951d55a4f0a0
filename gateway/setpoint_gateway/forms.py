"""The `model` of a multipart form, which is how audio is sent. The rest of it is the engine's to read."""

import re
from email.message import EmailMessage

from setpoint_gateway.errors import RefusalError

_MODEL = re.compile(rb'[; ]name="model"\r\n(?:[^\r\n]{1,256}\r\n){0,4}\r\n([ -~]{1,256})\r\n--')


def model_in_form(body: bytes) -> str | None:
    return found[1].decode() if (found := _MODEL.search(body)) else None


def form_naming_model(body: bytes, content_type: str, model: str | None) -> bytes:
    """Of two fields with one name, the last counts."""
    header = EmailMessage()
    header["Content-Type"] = content_type
    delimiter = f"\r\n--{header.get_boundary()}".encode(errors="replace")
    fields, closing, _ = body.partition(delimiter + b"--")
    if not closing or content_type.lower().count("boundary") != 1:
        raise RefusalError(400, "the body must be a whole multipart form")
    field = f'\r\nContent-Disposition: form-data; name="model"\r\n\r\n{model}'.encode()
    return fields + delimiter + field + closing + b"\r\n"
