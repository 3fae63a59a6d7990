"""The engines behind an SGLang router, which come and go."""

import re
import warnings
from contextlib import closing

from qrefit._errors import SyncError
from qrefit._link.options import Options
from qrefit._transport.http import HttpEndpoint


class Router:
    """A router's list of workers. `joined` are those that a link has taken from it."""

    def __init__(self, url: str, options: Options) -> None:
        self.url, self._options = url, options
        self.joined: set[str] = set()

    def _endpoint(self, url: str) -> closing[HttpEndpoint]:
        return closing(HttpEndpoint(url, self._options.api_key, self._options.lease_seconds))

    def listed(self) -> dict[str, bool] | None:
        """Whether the router takes each worker for healthy. None if this is no router."""
        with self._endpoint(self.url) as router:
            try:
                reply = router.get("/workers", self._options.lease_seconds)
            except OSError as error:
                raise SyncError(f"{router.name} does not give its list of workers: {error}.") from None
        workers: dict[str, bool] = {}
        try:
            for worker in reply["workers"]:
                url = re.sub(r"@\d+$", "", worker["url"])  # With --dp-aware, each data-parallel rank has an entry.
                workers[url] = workers.get(url, False) or bool(worker["is_healthy"])
        except (LookupError, TypeError):
            return None
        return workers

    def _answers(self, url: str) -> bool:
        with self._endpoint(url) as worker:
            try:
                reply = worker.call({"op": "status"}, timeout=self._options.lease_seconds)
            except OSError:
                return False
        return reply.get("state") != "unknown"

    def workers(self) -> list[str]:
        """Those to refit. A blocked one is among them. One that is down, in the router's view too, is not."""
        if (listed := self.listed()) is None:
            raise SyncError(f"{self.url} no longer answers as a router.")
        down = {url for url, healthy in listed.items() if not healthy and not self._answers(url)}
        for url in sorted(down):
            warnings.warn(f"The router's worker {url} is down, so it is left out until it answers again.", stacklevel=2)
        if not (workers := sorted(listed.keys() - down)):
            raise SyncError(f"The router {self.url} has no worker that answers. Start one, and add it to the router.")
        return workers
