"""Joins a folder to an engine's scheduler and prefix cache."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pyllama.engine.config import EngineConfig
from pyllama.engine.disk.folder import Folder
from pyllama.engine.disk.loads import PATIENCE_SECONDS, Loads
from pyllama.engine.disk.write_behind import WriteBehind
from pyllama.engine.helper_threads import HelperThreads
from pyllama.engine.scheduler import Scheduler
from pyllama.engine.task import Task
from pyllama.hardware.memory import format_size

logger = logging.getLogger(__name__)

_MOST_READERS = 4


@dataclass(frozen=True)
class Disk:
    folder: Folder
    key: bytes  # see key.py


def open_folder(config: EngineConfig) -> Folder | None:
    """None if the disk cache is off."""
    mib = config.cache_disk
    if config.cache_disk_path is None or mib == 0:
        return None
    limit = None if mib is None else sys.maxsize if mib < 0 else mib * 2**20
    folder = Folder(Path(config.cache_disk_path).expanduser(), limit)
    if folder.limit is not None:
        logger.info("disk cache: %s of %s in %s", format_size(folder.used), format_size(folder.limit), folder.path)
    return folder


class DiskCache:
    def __init__(self, scheduler: Scheduler[Task], disk: Disk, wake: Callable[[], None]) -> None:
        """A helper calls `wake` when `loads` has something to do."""
        self.folder = disk.folder
        self._scheduler = scheduler
        self._writing = HelperThreads("disk-writer")
        self._reading = HelperThreads("disk-reader", min(scheduler.cache.shape.parallel, _MOST_READERS))
        writer = WriteBehind(scheduler.cache, disk.folder, disk.key, self._writing)
        self.loads = Loads(scheduler, disk.folder, disk.key, writer, self._reading, wake)
        scheduler.cache.listen(writer)
        scheduler.on_start = self.loads.start

    def close(self) -> None:
        """Waits until all is written, for as long as the disk makes progress."""
        self._reading.close()
        self._writing.close()
        before = self.folder.progress
        while not self._writing.join(PATIENCE_SECONDS):
            if self.folder.progress == before:
                logger.warning("the disk cache does not answer, so its latest entries are lost")
                return
            before = self.folder.progress
        self._reading.join(PATIENCE_SECONDS)
        # Nothing may lead back from here to the model, whose memory would then wait for the garbage collector.
        self._scheduler.cache.listen(None)
        self._scheduler.on_start = None
