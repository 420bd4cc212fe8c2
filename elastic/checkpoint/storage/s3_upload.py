"""Writes one S3 object, several parts at a time. s3fs's own files send one after another."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

log = logging.getLogger(__name__)

PART_BYTES = 16 << 20
# Memory holds these, and the one that is being filled.
PARTS_AT_ONCE = 8
# S3 takes 10,000 parts. So after the first 64 GB they double every so often, which allows 2 TB.
_EQUAL_PARTS = 4000
_PARTS_PER_DOUBLING = 1000


class S3Upload(AbstractContextManager["S3Upload"]):
    """The object appears when the block ends. After an error, nothing of it stays in the bucket."""

    def __init__(
        self, filesystem: "AbstractFileSystem", path: str, on_progress: Callable[[], None]
    ) -> None:
        self._filesystem = filesystem
        self._bucket, self._key, _ = filesystem.split_path(path)
        self._on_progress = on_progress
        self._pool = ThreadPoolExecutor(PARTS_AT_ONCE, "s3-upload")
        self._upload_id: str | None = None
        self._buffer = bytearray()
        self._in_flight: deque[Future[dict[str, Any]]] = deque()
        self._uploaded: list[dict[str, Any]] = []

    def write(self, data: bytes | memoryview) -> None:
        """Adds bytes. It waits while `PARTS_AT_ONCE` are on their way, and raises their errors."""
        rest = memoryview(data).cast("B")
        while rest:
            room = self._part_bytes() - len(self._buffer)
            self._buffer += rest[:room]
            rest = rest[room:]
            if len(self._buffer) == self._part_bytes():
                self._send_buffer()

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        is_complete = False
        try:
            if kind is None:
                self._complete()
                is_complete = True
        finally:
            # A part that arrives after the abort would be kept, and billed.
            self._pool.shutdown(cancel_futures=True)
            if self._upload_id and not is_complete:
                abort(self._filesystem, self._bucket, key=self._key, upload_id=self._upload_id)

    def _part_bytes(self) -> int:
        if getattr(self._filesystem, "fixed_upload_size", False):
            # The user has said that the store wants equal parts, as Cloudflare's R2 does.
            return int(self._filesystem.default_block_size)
        parts = len(self._uploaded) + len(self._in_flight)
        doublings = max((parts - _EQUAL_PARTS) // _PARTS_PER_DOUBLING + 1, 0)
        return PART_BYTES << doublings

    def _send_buffer(self) -> None:
        if self._upload_id is None:
            self._upload_id = self._call("create_multipart_upload")["UploadId"]
        if len(self._in_flight) == PARTS_AT_ONCE:
            self._wait_for_oldest()
        number = len(self._uploaded) + len(self._in_flight) + 1
        self._in_flight.append(self._pool.submit(self._upload_part, number, self._buffer))
        self._buffer = bytearray()

    def _wait_for_oldest(self) -> None:
        self._uploaded.append(self._in_flight.popleft().result())

    def _upload_part(self, number: int, data: bytearray) -> dict[str, Any]:
        reply = self._call("upload_part", UploadId=self._upload_id, PartNumber=number, Body=data)
        self._on_progress()
        receipt = {name: reply[name] for name in ("ETag", "ChecksumSHA256") if name in reply}
        return {"PartNumber": number, **receipt}

    def _complete(self) -> None:
        if self._upload_id is None:
            self._call("put_object", Body=self._buffer)
            return
        if self._buffer:
            self._send_buffer()
        while self._in_flight:
            self._wait_for_oldest()
        parts = {"Parts": self._uploaded}
        self._call("complete_multipart_upload", UploadId=self._upload_id, MultipartUpload=parts)

    def _call(self, method: str, **arguments: object) -> Any:
        return _call(self._filesystem, method, Bucket=self._bucket, Key=self._key, **arguments)


def abort_uploads(
    filesystem: "AbstractFileSystem", folder: str, is_dead: Callable[[str], bool]
) -> None:
    """Aborts the unfinished uploads below a folder whose relative paths `is_dead` accepts."""
    bucket, key, _ = filesystem.split_path(folder)
    prefix = f"{key}/" if key else ""
    # At most a thousand. The next call finds the rest.
    found = _call(filesystem, "list_multipart_uploads", Bucket=bucket, Prefix=prefix)
    for upload in found.get("Uploads", ()):
        if is_dead(upload["Key"].removeprefix(prefix)):
            abort(filesystem, bucket, key=upload["Key"], upload_id=upload["UploadId"])


def abort(filesystem: "AbstractFileSystem", bucket: str, *, key: str, upload_id: str) -> None:
    """Has the store drop an upload's parts, if it can be reached."""
    try:
        _call(filesystem, "abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload_id)
    except Exception as error:
        log.debug("cannot abort the upload of %s: %s", key, error)


def _call(filesystem: "AbstractFileSystem", method: str, **arguments: object) -> Any:
    # s3fs retries, and adds the user's settings, such as for encryption. `req_kw` says who pays.
    return filesystem.call_s3(method, filesystem.req_kw, **arguments)
