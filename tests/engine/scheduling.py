"""Jobs that record what the scheduler gives them, for the tests on each back end."""

from engine.generation.job import Job, JobSettings
from engine.generation.penalties import Penalties
from engine.generation.scheduler import Scheduler
from engine.sampling import Sampling


class Recorder:
    """A `Writer` that keeps every row of logits. At the end it asks for those after each of `endings`."""

    finished = False

    def __init__(self, prompt, endings=(), boundaries=None):
        self.boundaries = boundaries or range(1, len(prompt) + 1)  # as if each token were a message
        self.prompt, self.tokens, self.logits, self._endings = list(prompt), [], [], list(endings)

    def mask(self, logits):
        self.logits.append(logits.copy())
        return logits

    def take(self, token):
        self.tokens.append(token)
        return []

    def close(self):
        return self._endings.pop(0) if self._endings else []

    def settle(self, logits):
        self.logits.append(None if logits is None else logits.copy())

    def last_deltas(self):
        return []


def job(prompt, tokens, endings=(), boundaries=None, **settings):
    sampling = Sampling(1.0, seed=len(prompt))
    return Job(Recorder(prompt, endings, boundaries), JobSettings(tokens, sampling, Penalties(), **settings), ())


def scheduler_of(model, parallel=3, queue=20, context=256, kv_type="f32", activations="int16"):
    return Scheduler(model, parallel=parallel, queue=queue, context=context, kv_type=kv_type, activations=activations)


def finish(scheduler, *jobs):
    """Submits them, and runs until nothing is left."""
    scheduler.submit(jobs)
    while scheduler.load() != (scheduler.parallel, 0):
        scheduler.step()
    return jobs


def alone(model, served, context=256, kv_type="f32", activations="int16"):
    """The logits that a session of its own gives for a job's prompt and tokens."""
    if served.error:
        raise served.error
    session = model.session(context, kv_type, activations)
    return [session.prefill(served.prompt), *(session.decode(token).copy() for token in served.writer.tokens[:-1])]
