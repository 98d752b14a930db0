"""One endpoint of the loopback Endpoints API: the platform's proxy, in front of a replica that it starts and stops."""

import threading

from .hub import DATE, MANAGER_TOKEN, account
from .loopback import Refusal, Service, route
from .replicas import start_replica


class HostedEndpoint(Service):
    """`gate.clear()` holds every start until `gate.set()`. With `reports_late`, it keeps its old state meanwhile."""

    def __init__(self, hub, namespace, settings):
        super().__init__()
        self.hub, self.namespace, self.settings = hub, namespace, settings
        self.state, self.error, self.reports_late = "pending", None, False
        self.updated_at, self.log = DATE, []
        self.gate = threading.Event()
        self.gate.set()
        self._replica, self._generation, self._starts = None, 0, []
        self._changed = threading.Condition(self.lock)
        self.start()

    def describe(self):
        with self.lock:
            model = {
                "task": None,
                **self.settings["model"],
                "secrets": dict.fromkeys(self.settings["model"]["secrets"]),
            }
            status = {"state": self.state, "errorMessage": self.error, "createdAt": DATE, "updatedAt": self.updated_at}
            return self.settings | {"model": model, "healthRoute": "/health", "status": status | {"url": self.url}}

    def update(self, settings):
        """A paused or sleeping endpoint takes the settings and stays as it is."""
        with self.lock:
            self.settings = settings
            if self.state not in ("paused", "scaledToZero"):
                self.start()
            return self.describe()

    def start(self):
        with self.lock:
            self._generation += 1
            if not self.reports_late:
                self._enter("updating" if self._replica else "initializing")
            self._starts.append(threading.Thread(target=self._boot, args=(self._generation, self.settings["model"])))
            self._starts[-1].start()

    def sleep(self):
        self._stop("scaledToZero")

    def pause(self):
        self._stop("paused")

    def settle(self, timeout=120):
        """Wait for a start to end, and return the state."""
        with self.lock:
            self._changed.wait_for(lambda: self.state not in ("initializing", "updating"), timeout)
            return self.state

    def close(self):
        self.pause()
        self.gate.set()
        for thread in self._starts:
            thread.join()
        super().close()

    @route("GET POST", "/.*")
    def _proxy(self, request):
        self._admit(request)
        with self.lock:
            if self.state == "scaledToZero":
                self.start()
            if not self._replica:
                self.settle(float(request.headers.get("X-Scale-Up-Timeout", 0)))
            if self.state == "paused":
                raise Refusal(400, "Bad Request: The endpoint is paused, ask a maintainer to restart it")
            if not (replica := self._replica):
                raise Refusal(503, "Service Unavailable")
        return replica.answer(request)

    def _admit(self, request):
        if self.settings["type"] == "public":
            return
        user, orgs, _ = account(request, required=True)
        if request.token == MANAGER_TOKEN:
            raise Refusal(403, "Forbidden")
        if self.settings["type"] == "private" and self.namespace not in (user, *orgs):
            raise Refusal(403, "Forbidden")

    def _boot(self, generation, model):
        self.gate.wait()
        if generation != self._generation:
            return
        self.log.append(f"Starting {model['repository']} at {model['revision']}")
        try:
            replica, error = start_replica(self.hub, model, self.log), None
        except (ValueError, RuntimeError) as failure:
            replica, error = None, str(failure)
            self.log.extend(error.splitlines())
        with self.lock:
            if generation == self._generation and replica:
                self._replica, replica = replica, self._replica
                self._enter("running")
            elif generation == self._generation:  # The old replica, if there is one, goes on serving.
                self._enter("updateFailed" if self._replica else "failed", error)
        if replica:
            replica.close()

    def _stop(self, state):
        with self.lock:
            self._generation += 1
            replica, self._replica = self._replica, None
            self._enter(state)
        if replica:
            replica.close()

    def _enter(self, state, error=None):
        self.state, self.error = state, error
        self._changed.notify_all()
