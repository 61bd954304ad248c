import concurrent.futures
import dataclasses
import multiprocessing
from multiprocessing import shared_memory


@dataclasses.dataclass
class Point:
    x: int


def double(point):
    return Point(point.x * 2)


def count(total, queue, name):
    with total.get_lock():
        total.value += 1
    block = shared_memory.SharedMemory(name)
    queue.put(bytes(block.buf[:2]))
    block.close()


if __name__ == "__main__":
    block = shared_memory.SharedMemory(create=True, size=8)
    block.buf[:2] = b"ok"
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        with context.Pool(2) as pool:
            print(method, pool.map(double, [Point(1), Point(2)]))
        total, queue = context.Value("i", 0), context.Queue()
        worker = context.Process(target=count, args=(total, queue, block.name))
        worker.start()
        print(queue.get(), worker.join(), total.value)
    with multiprocessing.Manager() as manager, concurrent.futures.ProcessPoolExecutor(2) as executor:
        print(list(manager.list([*executor.map(abs, [-1, -2])])))
    block.close()
    block.unlink()
