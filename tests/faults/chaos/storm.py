"""Keeps clients at work while the faults strike, and then lets everything come to rest."""

import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from random import Random

from tests.faults.chaos.clients import Clients, GaveUp, Unacknowledged
from tests.faults.chaos.faults import FAULTS
from tests.faults.chaos.scenarios import MIX

_SECONDS_PER_ROUND = 18
_CALM_SECONDS = (0.2, 1.2)
_SCENARIOS_AT_ONCE = 80
_RECOVERY_SECONDS = 60


class Storm:
    """The seed fixes the order of the scenarios and of the faults, though not their timing."""

    def __init__(self, servers, fleets, *, seed, tasks, rounds):
        self.clients = Clients()
        self.strikes = Counter()
        self.struck_at = defaultdict(list)
        """When each fault began, each time."""
        self.surprises = []
        self._servers = servers
        self._fleets = fleets
        self._seed = seed
        self._tasks = tasks
        self._rounds = rounds
        self._tasks_done = 0
        self._lock = threading.Lock()
        self._progress = threading.Event()
        self._over = threading.Event()

    def run(self):
        """Go on until all the rounds of faults are over and enough tasks are done."""
        feeder = threading.Thread(target=self._feed)
        feeder.start()
        try:
            self._strike()
            self._over.set()
            feeder.join(_RECOVERY_SECONDS)
        finally:
            self._over.set()
            self.clients.give_up.set()
            feeder.join()

    def _strike(self):
        random = Random(f"faults {self._seed}")
        schedule, struck = [], 0
        while struck < self._rounds * len(FAULTS) or self._tasks_done < self._tasks:
            schedule = schedule or random.sample(FAULTS, len(FAULTS))
            fault, dice = schedule.pop(), Random(random.random())
            # A fault proves little unless it meets workers at work.
            self._progress.clear()
            if not self._progress.wait(_RECOVERY_SECONDS):
                self.surprises.append(f"no work ended for {_RECOVERY_SECONDS} s")
                return
            time.sleep(dice.uniform(*_CALM_SECONDS))
            print(f"{time.strftime('%T')} {self._tasks_done:>7,} tasks done: {fault.__name__}")
            self.struck_at[fault].append(time.time())
            self.strikes[fault] += fault(self._servers, self._fleets, dice)
            struck += 1
            if quitters := [worker for fleet in self._fleets for worker in fleet.quitters()]:
                self.surprises += [f"{each.name} exited:\n{each.log[-2000:]}" for each in quitters]
                return

    def _feed(self):
        random = Random(f"scenarios {self._seed}")
        deck = [scenario for scenario, share in MIX.items() for _ in range(share.weight)]
        tasks_per_deck = sum(MIX[scenario].fewest_tasks for scenario in deck)
        seconds_per_deck = self._rounds * _SECONDS_PER_ROUND * tasks_per_deck / self._tasks
        room = threading.Semaphore(_SCENARIOS_AT_ONCE)
        cards, due_at = [], time.monotonic()
        with ThreadPoolExecutor(_SCENARIOS_AT_ONCE) as threads:
            while not self._over.wait(due_at - time.monotonic()):
                if room.acquire(timeout=0.1):
                    cards = cards or random.sample(deck, len(deck))
                    playing = threads.submit(self._play, cards.pop(), Random(random.random()))
                    playing.add_done_callback(lambda _: room.release())
                    due_at += seconds_per_deck / len(deck)

    def _play(self, scenario, random):
        try:
            scenario(self.clients, random)
        except Unacknowledged:
            pass
        except GaveUp:
            self.surprises.append(f"{scenario.__name__} was still waiting at the end")
        except Exception:
            self.surprises.append(f"{scenario.__name__} raised:\n{traceback.format_exc()}")
        else:
            with self._lock:
                self._tasks_done += MIX[scenario].fewest_tasks
            self._progress.set()
