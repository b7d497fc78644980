"""Reaching a site's Dask cluster, and choosing among its workers."""

import sys
import threading
from collections import Counter
from importlib.metadata import version
from typing import Any

from hedgerow.data.source import bare
from hedgerow.errors import HedgerowError, SettingError

_WORKER_WAIT_SECONDS = 120


class ClusterError(HedgerowError):
    """The cluster has failed. Its addresses are no other party's business, so they are private."""


class Cluster:
    """From a scheduler's address, which is dialled when needed, or from a `distributed.Client`."""

    def __init__(self, where: Any) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise SettingError('Dask needs an extra: pip install "hedgerow[dask]".') from None
        self._address = where.strip() if isinstance(where, str) else None
        self._client = where if isinstance(where, Client) else None
        if not (self._address or self._client):
            raise SettingError("Name a Dask cluster by its scheduler's address, or by a Client.")
        self._lock = threading.Lock()
        self._n_shards: Counter[str] = Counter()  # that each worker has been given

    @property
    def client(self) -> Any:
        with self._lock:
            if self._client is None or self._client.status != "running":
                self._client = self._dial()
            return self._client

    def workers(self) -> list[str]:
        """At least one, with the least used first."""
        client = self.client
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
            addresses = client.nthreads()
        except OSError as error:  # a timeout is one
            raise ClusterError(
                "The site's Dask cluster has no workers.", private=f"({error})"
            ) from None
        if not addresses:  # the only one has just left
            return self.workers()
        return sorted(addresses, key=lambda address: (self._n_shards[address], address))

    def assign(self, address: str) -> None:
        self._n_shards[address] += 1

    def check_versions(self) -> None:
        """Dask sends functions by name, so every process needs the same ones."""
        found, own = self.client.get_versions(packages=["hedgerow"]), version("hedgerow")
        for name, its in {"The scheduler": found["scheduler"], **found["workers"]}.items():
            if (theirs := its["packages"]["hedgerow"]) != own:
                raise SettingError(
                    "The Dask scheduler and every worker need the site's version of Hedgerow.",
                    private=f"{name} has {theirs or 'none'}, and the site has {own}.",
                )

    def _dial(self) -> Any:
        from distributed import Client
        from distributed.comm import get_address_host_port

        if not self._address:
            raise ClusterError("The Dask client is closed. Make the sites again with a new one.")
        try:
            get_address_host_port(self._address)  # a client with a malformed one hangs on exit
            return Client(self._address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ClusterError(
                "The site's Dask scheduler cannot be reached.",
                private=f"Check the address {self._address!r}: {error}",
            ) from None


def is_dask(value: object, kind: str = "DataFrame") -> bool:
    module = sys.modules.get("dask.dataframe")  # if it is not imported, `value` cannot be from it
    return isinstance(value, getattr(module, kind, ()))


def is_on_cluster(source: object) -> bool:
    """Whether it is a Dask frame, and a client is running. Dask itself is local without one."""
    return is_dask(bare(source)) and _current_client() is not None


def current_cluster() -> Cluster:
    return Cluster(_current_client())


def _current_client() -> Any:
    try:
        return sys.modules["distributed"].Client.current()
    except (KeyError, ValueError):
        return None
