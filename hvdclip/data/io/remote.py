"""S3, HTTP and the other stores that fsspec knows."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import fsspec
import fsspec.asyn

from hvdclip.data.io.names import is_litter
from hvdclip.data.io.retries import NoSuchData, is_lasting, retry
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.sample import check_file_size
from hvdclip.errors import DataUnavailable, UserError
from hvdclip.outages import Result, storage_timeout

_WEB = ("http", "https")
_STAMPS = ("ETag", "etag", "md5Hash", "Last-Modified", "LastModified", "mtime", "updated")
# A server that ignores ranges sends the whole file for each read, which only a small file can bear.
_MAX_UNRANGED_BYTES = 64 << 20
# A credential service that is throttled looks like none at all. Where nothing has been read yet,
# none at all is likelier, and is reported after this time.
_SECONDS_FOR_FIRST_CREDENTIALS = 10
_CREDENTIALS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or FSSPEC_S3_ANON=true for a public bucket"
)
_answering_schemes: set[str] = set()
# By process too. A fork must neither use nor close its parent's, whose sockets it shares.
_filesystems: dict[tuple[int, str, float], Any] = {}
# Before 2025.3.2, a fork would wait for ever on the event loop of a thread that it lacks.
os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def _filesystem(scheme: str, timeout: float) -> Any:
    key = os.getpid(), scheme, timeout
    return _filesystems.get(key) or _filesystems.setdefault(key, _connect(scheme, timeout))


def _connect(scheme: str, timeout: float) -> Any:
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    try:
        if scheme in _WEB:
            import aiohttp

            limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
            options["client_kwargs"] = {"timeout": limits, "trust_env": True}
        elif scheme in ("s3", "s3a"):
            options["config_kwargs"] = {
                "connect_timeout": timeout,
                "read_timeout": timeout,
                "max_pool_connections": 64,
                "retries": {"total_max_attempts": 1},
            }
        filesystem = fsspec.filesystem(scheme, **options)
    except (ImportError, ValueError) as error:
        remedy = "Run: pip install 'hvdclip[s3]'" if scheme == "s3" else str(error)
        raise UserError(f"cannot read {scheme}:// addresses. {remedy}") from None
    filesystem.retries = 1  # s3fs would multiply our attempts by its own.
    return filesystem


def _as_os_error(error: Exception) -> OSError:
    """Only a server's definite answer may count as lasting."""
    # fsspec reports any failure of an HTTP look-up, a time-out too, as a missing file.
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    from_aiohttp = type(cause).__module__.startswith(("aiohttp", "asyncio"))
    if cause is not None and (from_aiohttp or isinstance(cause, OSError)):
        error = cause  # type: ignore[assignment]
    status = getattr(error, "status", None)
    if status in (404, 410):
        return FileNotFoundError(str(error))
    if status in (401, 403):
        return PermissionError(str(error))
    return error if is_lasting(error) else OSError(f"{type(error).__name__}: {error}")  # type: ignore[return-value]


def _as_file(path: str, info: dict[str, Any]) -> File:
    return File(path, info["size"], next((str(info[x]) for x in _STAMPS if x in info), ""))


@dataclass(frozen=True)
class RemoteStorage(Storage):
    scheme: str
    timeout: float
    remote = True

    def _call(
        self, path: str, action: Callable[[Any], Result], *, was_found: bool = False
    ) -> Result:
        start = time.monotonic()

        def attempt() -> Result:
            filesystem = _filesystem(self.scheme, self.timeout)
            try:
                result = action(filesystem)
            except UserError:
                raise
            except Exception as error:
                if type(error).__name__ != "NoCredentialsError":
                    raise _as_os_error(error) from None
                if filesystem is _filesystem(self.scheme, self.timeout):
                    # A client looks for credentials only once.
                    _filesystems.pop((os.getpid(), self.scheme, self.timeout), None)
                patience = min(_SECONDS_FOR_FIRST_CREDENTIALS, storage_timeout())
                had_some = was_found or self.scheme in _answering_schemes
                if had_some or time.monotonic() - start < patience:
                    raise OSError(f"there are no credentials. {_CREDENTIALS}") from None
                raise NoSuchData(f"there are no credentials for {path}. {_CREDENTIALS}.") from None
            _answering_schemes.add(self.scheme)
            return result

        return retry(path, attempt)

    def stat(self, path: str) -> File:
        info = self._call(path, lambda filesystem: filesystem.info(path))
        if info["type"] == "directory" or info.get("mimetype") == "text/html":
            return File(path, 0, "", is_folder=True)
        if info.get("size") is None:
            raise UserError(f"the server does not tell the size of {path}. Download the file.")
        return _as_file(path, info)

    def listed_files(self, folder: str) -> dict[str, File]:
        if self.scheme in _WEB:
            return {}
        try:
            entries = self._call(folder, lambda filesystem: filesystem.ls(folder, detail=True))
        except OSError:  # The right to read does not include the right to list.
            return {}
        named = {f"{folder}/{x['name'].rpartition('/')[2]}": x for x in entries}
        return {path: _as_file(path, x) for path, x in named.items() if x["type"] == "file"}

    def read_range(self, file: File, offset: int, size: int) -> bytes:
        def fetch(filesystem: Any) -> bytes:
            data: bytes = filesystem.cat_file(file.path, start=offset, end=offset + size)
            if len(data) == size:
                return data
            if len(data) != file.size:
                raise OSError(f"{len(data)} bytes came in place of {size}")
            if file.size > _MAX_UNRANGED_BYTES:
                raise UserError(
                    f"the server of {file.path} ignores requests for a range of bytes. "
                    "Use one that honours them, such as nginx, or download the data."
                )
            return data[offset : offset + size]

        return self._call(file.path, fetch, was_found=True) if size else b""

    def read_file(self, path: str) -> bytes:
        try:
            data: bytes = self._call(path, lambda store: store.cat_file(path), was_found=True)
        except PermissionError as error:
            # Credentials lapse, so a refusal says nothing about the sample.
            raise DataUnavailable(
                f"access to {path} is refused ({error}). Check the credentials."
            ) from None
        check_file_size(len(data))
        return data

    def list_folder(self, path: str) -> tuple[list[str], list[str]]:
        folder = f"{path}/" if self.scheme in _WEB else path
        folders, files = set[str](), set[str]()
        for entry in self._call(path, lambda filesystem: filesystem.ls(folder, detail=True)):
            name = entry["name"].rstrip("/")
            if path.endswith(name) or "?" in name:  # The folder itself, or a link that sorts it.
                continue
            if not is_litter(name := name.rpartition("/")[2]):
                (folders if entry["type"] == "directory" else files).add(name)
        return sorted(folders), sorted(files)

    def glob(self, pattern: str) -> list[str]:
        found = self._call(pattern, lambda filesystem: filesystem.glob(pattern))
        return sorted(x if "://" in x else f"{self.scheme}://{x}" for x in found)

    def tree_stamp(self, path: str) -> str:
        return repr(list(self.walk(path)))
