"""Store keys under one prefix, which are deleted when every rank has dropped its ScopedStore."""

from contextlib import suppress

from ..utils.finalizers import register_finalizer
from .store import RankStore, StoreClosedError


class ScopedStore:
    def __init__(self, store: RankStore, prefix: str, user_count: int) -> None:
        self.rank_store, self._prefix = store, prefix
        self._written_keys: set[str] = set()
        register_finalizer(self, _release_keys, store, prefix, self._written_keys, user_count)

    def add(self, key: str, amount: int) -> int:
        return self.rank_store.add(self._record_key(key), amount)

    def append_line(self, key: str, line: str) -> None:
        self.rank_store.append_line(self._record_key(key), line)

    def write(self, key: str, value: bytes) -> None:
        self.rank_store.write(self._record_key(key), value)

    def read(self, key: str) -> bytes | None:
        return self.rank_store.read(f"{self._prefix}/{key}")

    def read_lines(self, key: str) -> list[bytes]:
        return (self.read(key) or b"").splitlines()

    def delete_key(self, key: str, *, is_plain: bool = False) -> None:
        self.forget_key(key)
        self.rank_store.delete_key(f"{self._prefix}/{key}", is_plain=is_plain)

    def forget_key(self, key: str) -> None:
        """Another rank deletes `key`."""
        self._written_keys.discard(key)

    def _record_key(self, key: str) -> str:
        self._written_keys.add(key)
        return f"{self._prefix}/{key}"


def _release_keys(store: RankStore, prefix: str, written_keys: set[str], user_count: int) -> None:
    with suppress(StoreClosedError):
        store.append_line(f"{prefix}/written_keys", "\n".join([*written_keys, "written_keys", "released"]))
        if store.add(f"{prefix}/released", 1) == user_count:
            for key in set((store.read(f"{prefix}/written_keys") or b"").decode().splitlines()):
                store.delete_key(f"{prefix}/{key}")
