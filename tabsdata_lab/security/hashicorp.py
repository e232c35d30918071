"""Reading from HashiCorp Vault's key-value engine, version 2."""

from __future__ import annotations

import json
import os
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from tabsdata_lab.exceptions import CredentialError, did_you_mean

TIMEOUT_SECONDS = 30


class _NoRedirects(HTTPRedirectHandler):
    """urllib would carry the token to whichever host a redirect names."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def read_field(prefix: str, url: str, token: str, path: str, name: str) -> str:
    """`prefix` starts the names of the environment variables that describe the server."""
    mount = os.environ.get(f"{prefix}MOUNT", "secret").strip("/")
    where = f"{path!r} in the engine {mount!r}"
    if urlsplit(url).scheme not in ("http", "https"):
        raise CredentialError(f"{prefix}URL is not a web address. Give it as https://host:8200.")
    headers = {"X-Vault-Token": token, "X-Vault-Request": "true"}
    if namespace := os.environ.get(f"{prefix}NAMESPACE"):
        headers["X-Vault-Namespace"] = namespace
    address = f"{url.rstrip('/')}/v1/{quote(mount)}/data/{quote(path.strip('/'))}"
    try:
        request = Request(address, headers=headers)
        with build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS) as response:
            fields = dict(json.load(response)["data"]["data"])
    except HTTPError as error:
        error.close()
        advice = {
            307: f"Set {prefix}URL to the active server.",
            403: f"Check that {prefix}TOKEN is valid, and that its policy may read there.",
            404: f"Check the path, and set {prefix}MOUNT if the engine has another name.",
            503: "Unseal it, or try again later.",
        }.get(error.code, "See its log.")
        raise CredentialError(
            f"Vault answered {error.code} {error.reason} for {where}. {advice}"
        ) from None
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise CredentialError(f"Vault cannot be reached ({reason}). Check {prefix}URL.") from None
    except (HTTPException, KeyError, TypeError, ValueError):
        raise CredentialError(
            f"No key-value secret of version 2 could be read for {where}. Check {prefix}URL, "
            f"{prefix}TOKEN and {prefix}MOUNT."
        ) from None
    if name not in fields:
        advice = did_you_mean(name, fields) or f"It has {', '.join(map(repr, fields))}."
        raise CredentialError(f"Vault's secret {where} has no field {name!r}. {advice}")
    value = fields[name]
    return value if isinstance(value, str) else json.dumps(value)
