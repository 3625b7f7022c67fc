"""Worker processes that prepare training images while the device works on earlier ones."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from pgfsl.devices import pick_workers
from pgfsl.errors import InputError

Key = TypeVar("Key")
Item = TypeVar("Item")


class ReadAhead(Generic[Key, Item]):
    """Called with keys, it equals ``map(read, keys)``. Its workers last from call to call.

    Args:
        read: Gives the tensors for a key, and depends on nothing else. It must be picklable.
        device: For an accelerator, the tensors come in pinned memory.
        workers: The number of processes; by default as many as suit the device.
    """

    def __init__(
        self, read: Callable[[Key], Item], device: torch.device, workers: int | None = None
    ) -> None:
        workers = pick_workers(device, workers)
        self._keys: list[Key] = []
        self._loader: Any = DataLoader(
            _Reader(read),
            batch_size=None,
            sampler=self._keys,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device.type not in ("cpu", "mps"),
            generator=torch.Generator(),  # it would otherwise draw from the global one
        )

    def __call__(self, keys: Iterable[Key]) -> Iterator[Item]:
        self._keys[:] = keys
        for item in self._loader:
            if isinstance(item, InputError):
                raise InputError(f"{item} `pgfsl data check` lists all unreadable files.")
            yield item


class _Reader(Dataset):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.read(key)
        except InputError as error:  # a worker would add its traceback to the message
            return error
