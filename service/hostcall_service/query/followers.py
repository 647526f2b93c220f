"""A follower's wait for a job to print more."""

from __future__ import annotations

from hostcall.wire import control
from hostcall_service.ingest.polling import Polling
from hostcall_service.query import pages
from hostcall_service.store.catalog import Store
from hostcall_service.system.config import Config


class Followers:
    """Waits apart from the making of the page, so that a waiting request holds no memory for it."""

    def __init__(self, store: Store, polling: Polling, config: Config) -> None:
        self._store = store
        self._polling = polling
        self._most_seconds = config.long_poll_seconds

    async def wait(self, request: control.Read, uid: int) -> bool:
        """Returns whether there is news. If not, the request's time has passed."""
        wanted = [(request.job, request.cursor[1]), *request.others.items()]
        watched = [(self._store.get(job, uid), sequence) for job, sequence in wanted]

        def has_news() -> bool:
            return any(pages.has_news(job, sequence) for job, sequence in watched)

        await self._polling.until(has_news, min(request.wait, self._most_seconds))
        return has_news()
