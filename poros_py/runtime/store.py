"""Where engines look for a plan or kernels before they build them."""

from dataclasses import dataclass, field

from poros_py.runtime.cache import DiskCache


@dataclass
class Store:
    disk: DiskCache | None = None
    saved: dict[str, bytes] = field(default_factory=dict)
    """What a saved file, or an earlier engine of the same model, brings along."""

    def get(self, key: str) -> bytes | None:
        return self.saved.get(key) or (self.disk.get(key) if self.disk else None)

    def put(self, key: str, data: bytes) -> None:
        if self.disk and data:
            self.disk.put(key, data)
