"""A real S3 server on the loopback address, with dummy credentials."""

import functools
import logging
import os
import secrets

# No look-up of credentials may leave this machine, in this process or in any that it starts.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

SECRET = "dummy-secret-8f3a1c"


@functools.cache
def _endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return "http://{}:{}".format(*server.get_host_and_port())


@functools.cache
def _client():
    import boto3

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=_endpoint(), region_name="us-east-1", **keys)


class Bucket:
    """A new bucket. `url` has a prefix, under which `put` and `delete` work."""

    def __init__(self):
        self.name = f"test-{secrets.token_hex(6)}"
        self.url = f"s3://{self.name}/data"
        self.options = {"key": "dummy", "secret": SECRET, "endpoint_url": _endpoint()}
        self.client = _client()
        self.client.create_bucket(Bucket=self.name)

    def put(self, path, data):
        self.client.put_object(Bucket=self.name, Key=f"data/{path}", Body=bytes(data))

    def delete(self, path):
        self.client.delete_object(Bucket=self.name, Key=f"data/{path}")
