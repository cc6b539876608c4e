"""Lets a CPU take `generate`'s fast path, by running the step's Python where a GPU replays its graph."""

from contextlib import contextmanager
from unittest import mock

from bnb_core.models.optimize import generation
from bnb_core.models.optimize.generation import replay, session


class Rerunner:
    def warm_up(self, step):
        step()

    def record(self, step):
        self.step = step
        step()

    def start(self):
        self.logits = self.step()

    def result(self):
        return self.logits

    def wait(self):
        pass

    def close(self):
        vars(self).clear()


@contextmanager
def on_the_cpu_too():
    with (
        mock.patch.object(generation, "can_capture", lambda on: on.type == "cpu" or replay.can_capture(on)),
        mock.patch.object(session, "Replayer", lambda on: Rerunner() if on.type == "cpu" else replay.Replayer(on)),
    ):
        yield
