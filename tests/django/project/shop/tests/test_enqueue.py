import sys

from django.test import TestCase

import pgflowq.django  # noqa: F401
from shop.tasks import echo

assert "worker" not in sys.argv, "a worker has imported this"


class EnqueueTest(TestCase):
    def test_a_task_waits(self):
        assert echo.get_result(echo.enqueue(1).id).status == "READY"
