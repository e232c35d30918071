"""Amazon S3, Azure Blob Storage and Google Cloud Storage."""

from __future__ import annotations

from datetime import datetime

from tabsdata_lab.connectors.cloud.objects import ObjectDestination, ObjectSource, Options
from tabsdata_lab.connectors.cloud.remote import Addresses, PathsBelow
from tabsdata_lab.connectors.files.formats import FileFormat
from tabsdata_lab.exceptions import DestinationConfigurationError
from tabsdata_lab.security.credentials import (
    AzureAccountKeyCredentials,
    GCPServiceAccountKeyCredentials,
    S3AccessKeyCredentials,
)
from tabsdata_lab.security.secrets import Secret


class S3Source(ObjectSource):
    """Reads `s3://bucket/key` from Amazon S3, or with `endpoint` from a store that imitates it.

    It takes a `td.Connection` too, with `path` below it. Wildcards, formats and
    `initial_last_modified` are as for `LocalFileSource`.
    """

    _schemes = ("s3",)
    _signs_in_with = S3AccessKeyCredentials

    def __init__(
        self,
        uri: Addresses,
        credentials: S3AccessKeyCredentials | None = None,
        format: FileFormat | str | None = None,
        initial_last_modified: str | datetime | None = None,
        region: str | Secret | None = None,
        *,
        path: PathsBelow = None,
        endpoint: str | Secret | None = None,
        options: Options = None,
    ) -> None:
        super().__init__(
            uri,
            credentials,
            format,
            initial_last_modified,
            path=path,
            endpoint=endpoint,
            options=options,
        )
        self.region = region


class S3Destination(ObjectDestination):
    """Writes `s3://bucket/key` to Amazon S3, or with `endpoint` to a store that imitates it.

    It takes a `td.Connection` too, with `path` below it. Formats and placeholders are as for
    `LocalFileDestination`.
    """

    _schemes = ("s3",)
    _signs_in_with = S3AccessKeyCredentials

    def __init__(
        self,
        uri: Addresses,
        credentials: S3AccessKeyCredentials | None = None,
        format: FileFormat | str | None = None,
        region: str | Secret | None = None,
        catalog: None = None,
        *,
        path: PathsBelow = None,
        endpoint: str | Secret | None = None,
        options: Options = None,
    ) -> None:
        if catalog is not None:
            raise DestinationConfigurationError(
                "S3Destination registers nothing in a catalog. Leave out catalog=, or write "
                "Iceberg tables with td.DltDestination."
            )
        super().__init__(uri, credentials, format, path=path, endpoint=endpoint, options=options)
        self.region = region


class AzureSource(ObjectSource):
    """Reads `az://container/name` from Azure Blob Storage, as `S3Source` does from S3."""

    _schemes = ("az",)
    _signs_in_with = AzureAccountKeyCredentials


class AzureDestination(ObjectDestination):
    """Writes `az://container/name` to Azure Blob Storage, as `S3Destination` does to S3."""

    _schemes = ("az",)
    _signs_in_with = AzureAccountKeyCredentials


class GCSSource(ObjectSource):
    """Reads `gs://bucket/name` from Google Cloud Storage, as `S3Source` does from S3."""

    _schemes = ("gs",)
    _signs_in_with = GCPServiceAccountKeyCredentials


class GCSDestination(ObjectDestination):
    """Writes `gs://bucket/name` to Google Cloud Storage, as `S3Destination` does to S3."""

    _schemes = ("gs",)
    _signs_in_with = GCPServiceAccountKeyCredentials
