"""Uploads snapshots to an S3-compatible bucket, and deletes them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from trainstack.common.errors import TrainstackError, missing_extra


@contextlib.contextmanager
def _client(location: Mapping[str, Any], keys: Mapping[str, str]) -> Iterator[Any]:
    """An S3 client whose errors become TrainstackErrors. If `keys` is empty, boto3 finds the user's credentials."""
    try:
        import boto3
        from botocore import config, exceptions
    except ImportError:
        raise missing_extra("`code_store`", "s3") from None
    settings = config.Config(
        s3={"addressing_style": "virtual" if location["virtual_hosts"] else "path"},
        connect_timeout=10,
        request_checksum_calculation="when_required",  # Many compatible services refuse Amazon's newer checksums.
    )
    try:
        session = boto3.Session(
            *map(keys.get, ("access_key", "secret_key", "session_token")), region_name=location["region"]
        )
        yield session.client("s3", endpoint_url=location.get("endpoint"), config=settings)
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise TrainstackError(f"Bucket {location['bucket']}: {error}. Check `code_store` and your keys.") from None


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
