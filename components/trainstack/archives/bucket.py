"""Uploads, reads and deletes objects in an S3-compatible bucket: snapshots, and on Volcengine the journal."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

from trainstack.common.errors import TrainstackError, Unreachable, missing_extra

_CREATING = threading.Lock()


@contextlib.contextmanager
def _client(location: Mapping[str, Any], keys: Mapping[str, str]) -> Iterator[Any]:
    """An S3 client whose errors become ours. If `keys` is empty, boto3 finds the user's credentials."""
    try:
        from botocore import exceptions
    except ImportError:
        raise missing_extra("`code_store`", "s3") from None
    try:
        with _CREATING:
            credentials = tuple(map(keys.get, ("access_key", "secret_key", "session_token")))
            client = _connect(location.get("endpoint"), location["region"], location["virtual_hosts"], credentials)
        yield client
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        status = getattr(error, "response", None) and error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        is_outage = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError) or (status or 0) >= 500
        message = f"Bucket {location['bucket']}: {error}. Check `code_store` and your keys."
        raise (Unreachable if is_outage else TrainstackError)(message) from None


@functools.cache
def _connect(endpoint: str | None, region: str, virtual_hosts: bool, credentials: tuple[str | None, ...]) -> Any:
    """Making a client takes a fifth of a second, so all threads share one."""
    import boto3
    from botocore import config

    settings = config.Config(
        s3={"addressing_style": "virtual" if virtual_hosts else "path"},
        connect_timeout=10,
        request_checksum_calculation="when_required",  # Many compatible services refuse Amazon's newer checksums.
    )
    return boto3.Session(*credentials, region_name=region).client("s3", endpoint_url=endpoint, config=settings)


def upload(location: Mapping[str, Any], keys: Mapping[str, str], key: str, stream: IO[bytes]) -> None:
    with _client(location, keys) as client:
        client.put_object(Bucket=location["bucket"], Key=key, Body=stream)


def delete(location: Mapping[str, Any], keys: Mapping[str, str], key: str) -> None:
    with _client(location, keys) as client:
        client.delete_object(Bucket=location["bucket"], Key=key)


def read_all(location: Mapping[str, Any], keys: Mapping[str, str], prefix: str) -> list[bytes]:
    """The content of every object whose key starts with the prefix."""
    with _client(location, keys) as client:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=location["bucket"], Prefix=prefix)
        names = [each["Key"] for page in pages for each in page.get("Contents", [])]
        return [client.get_object(Bucket=location["bucket"], Key=name)["Body"].read() for name in names]
