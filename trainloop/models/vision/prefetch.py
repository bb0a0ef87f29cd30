"""Decodes and resizes images in threads, while the model works on earlier ones."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from trainloop.data.example import ImageRef
from trainloop.models.vision.processor import Pixels

THREADS = 4
MOST_IMAGES_AHEAD = 32  # one that is split into tiles takes up to 100 MB


class Prefetcher:
    def __init__(self, load: Callable[[ImageRef], Pixels]) -> None:
        self._load = load
        self._pool = ThreadPoolExecutor(THREADS, thread_name_prefix="trainloop-images")
        self._waiting: deque[ImageRef] = deque()
        self._started: dict[str, Future[Pixels]] = {}  # by digest

    def expect(self, images: Iterable[ImageRef]) -> None:
        """In about the order in which they will be taken. Any others that have been started are forgotten."""
        self._waiting = deque({image.digest: image for image in images}.values())
        wanted = {image.digest for image in self._waiting}
        self._started = {digest: future for digest, future in self._started.items() if digest in wanted}
        self._start_more()

    def take(self, image: ImageRef) -> Pixels:
        future = self._started.pop(image.digest, None)
        self._start_more()
        return future.result() if future else self._load(image)

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < MOST_IMAGES_AHEAD:
            image = self._waiting.popleft()
            if image.digest not in self._started:
                self._started[image.digest] = self._pool.submit(self._load, image)
