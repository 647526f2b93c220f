"""Making a reader's next page while the last is still on its way."""

import asyncio

import msgspec

from hostcall.wire.queries import control
from hostcall_service.query import pages
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system.workers import Workers

_Page = tuple[control.PageHead, bytes, bytes]

_KEPT_PAGES = 8
_KEPT_SECONDS = 2.0
_key = msgspec.msgpack.encode  # of a request


class ReadAhead:
    """Makes pages of output, and keeps a few that readers are about to ask for."""

    def __init__(self, workers: Workers, reply_bytes: int) -> None:
        self._workers = workers
        self._reply_bytes = reply_bytes
        self._ahead: dict[bytes, asyncio.Task[_Page]] = {}

    async def read(self, job: StoredJob, request: control.Read, uid: int) -> _Page:
        request = msgspec.structs.replace(request, wait=0.0, others={})
        page = await (self._ahead.pop(_key(request), None) or self._make(job, request, uid))
        following = msgspec.structs.replace(request, cursor=page[0].cursor)
        key = _key(following)
        if page[0].more and len(self._ahead) < _KEPT_PAGES and key not in self._ahead:
            task = self._ahead[key] = asyncio.create_task(self._make(job, following, uid))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._ahead.pop, key, None)
            await asyncio.sleep(0)  # so that it begins before this page is sent, which takes long
        return page

    async def _make(self, job: StoredJob, request: control.Read, uid: int) -> _Page:
        return await self._workers.run(("query", uid), pages.read, job, request, self._reply_bytes)
