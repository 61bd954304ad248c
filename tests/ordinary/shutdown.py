import atexit
import logging.handlers
import pickle
import sys
import threading
import time
import weakref


class Noisy:
    def __del__(self):
        print("finalised", WORD)


def late():
    time.sleep(0.05)
    print("thread")


WORD = "late"
noisy = pickle.loads(pickle.dumps(Noisy()))
atexit.register(print, "atexit")
weakref.finalize(late, print, "weakref")
threading.Thread(target=late).start()
logging.getLogger().addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler("log")))
logging.warning("buffered")
sys.kept = open("held", "wb")  # noqa: SIM115
sys.kept.write(b"held by a module")
