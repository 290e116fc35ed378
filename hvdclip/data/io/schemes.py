"""Which storage serves a path."""

from __future__ import annotations

from hvdclip.data.io.storage import LocalStorage, Storage, is_url


def storage_for(path: str, timeout: float) -> Storage:
    if not is_url(path):
        return LocalStorage()
    from hvdclip.data.io.remote import RemoteStorage  # fsspec is slow to import.

    return RemoteStorage(path.partition("://")[0].lower(), timeout)
