"""Builds the archives that `queries.py` measures, with the real writer."""

import contextlib
import os
import uuid
from hashlib import md5
from unittest import mock

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Columns, Origin, encode_columns
from afterpod.records import Container, End, Event, Exit, Job, Pod, Reference, Seal
from afterpod.runtime import times
from lookup import open_writer

# An archive grows by days, so that a day's work is the same at every size.
NAMESPACES, PODS_A_DAY, FAILING_EVERY = 20, 1000, 20
DAY = 86400
END = 1_767_225_600  # where every archive ends
LAST_DAY = times.to_text((END - DAY) * times.SECOND)


def at(second):
    return times.to_text(int(second * times.SECOND))


def uid_of(*parts):
    return str(uuid.UUID(bytes=md5(repr(parts).encode(), usedforsecurity=False).digest()))


def event(about, second, reason, message, **fields):
    return Event(
        time=at(second),
        object=about,
        type="Normal",
        reason=reason,
        message=message,
        count=1,
        event_uid=uid_of(about.uid, reason, message, second),
        **fields,
    )


def add_lines(batch, origin, second, count, step=1000):
    stamps = [times.to_text(second * times.SECOND + n * step).encode() for n in range(count)]
    texts = [f"INFO trainer step={n} loss=0.{n * 7919 % 10**6:06d}" for n in range(count)]
    batch.add_lines(encode_columns(origin, Columns(stamps, ["stdout"] * count, texts)))


def add_pod(batch, namespace, name, second, job=None, code=0, runs=1, lines=5):
    """Add a pod whose container runs for 5 s, once every 10 s."""
    uid, node = uid_of(namespace, name), f"node-{second % 50}"
    own = {"namespace": namespace, "pod": name, "uid": uid, "node": node}
    if job:
        own |= {"workload": f"job/{job.name}", "workload_uid": job.uid}
    about, began = Reference(kind="Pod", name=name, uid=uid), at(second)

    def state(when, phase, container, **more):
        message = f"pod {name} is {phase} on {node}"
        return Pod(time=when, phase=phase, containers=[container], message=message, **own, **more)

    first = {"created": began, "owners": job and [job]}
    first["restart_policy"] = "OnFailure" if runs > 1 else "Never"
    records = [
        state(began, "Pending", Container(name="main", image="trainer:1"), **first),
        event(about, second, "Scheduled", f"Successfully assigned {name} to {node}", **own),
    ]
    phase, cause = ("Failed", "error") if code else ("Succeeded", "succeeded")
    for restart in range(runs):
        start = second + 10 * restart
        started, finished = at(start), at(start + 5)
        status = {"name": "main", "id": uid_of(uid, restart), "restart": restart}
        result = {"exit_code": code, "reason": "Error" if code else "Completed"}
        result |= {"started": started, "finished": finished}
        ended = Container(state="terminated", **status, **result)
        run = {"time": finished, "container": "main", "restart": restart, **own}
        records += [
            event(about, start, "Started", "Started container main", container="main", **own),
            state(started, "Running", Container(state="running", started=started, **status)),
            state(finished, phase if restart == runs - 1 else "Running", ended),
            Exit(message=f"container main exited with {code}", cause=cause, **run, **result),
            Seal(message="the log is complete", lines=lines, **run),
        ]
        origin = Origin(namespace, name, uid, node, own.get("workload"), None, "main", restart)
        add_lines(batch, origin, start + 1, lines)
    end = End(time=finished, phase=phase, cause=cause, containers=[ended], message=cause, **own)
    batch.add_records([*records, end])


def job_status(namespace, job, second, condition, owner=None):
    return Job(
        time=at(second),
        namespace=namespace,
        workload=f"job/{job.name}",
        workload_uid=job.uid,
        object=job,
        owners=owner and [owner],
        condition=condition,
        message=f"Job {job.name}: {condition}",
    )


def add_job(batch, namespace, name, second, pods=1, code=0, owner=None):
    """Add a Job and its pods. Only the last pod exits with `code`."""
    job = Reference(kind="Job", name=name, uid=uid_of(namespace, name))
    own = {"namespace": namespace, "workload": f"job/{name}", "workload_uid": job.uid}

    batch.add_records([job_status(namespace, job, second, "Created", owner)])
    for number in range(pods):
        pod = f"{name}-{number}-x"
        batch.add_records([event(job, second, "SuccessfulCreate", f"Created pod: {pod}", **own)])
        add_pod(batch, namespace, pod, second + number, job, code if number == pods - 1 else 0)
    ending = "Failed" if code else "Complete"
    batch.add_records([job_status(namespace, job, second + pods + 6, ending, owner)])


@contextlib.contextmanager
def writing(root):
    """Yield a function that commits a batch as if at the given second."""
    writer, name = open_writer(root)

    def commit(batch, second=END - 1):
        with mock.patch.object(times, "now", return_value=at(second)):
            writer.commit([batch])

    yield commit
    writer.close()
    os.close(name)


def many_pods(root, count):
    """Jobs of one pod. `train-0-0-x` is the newest, and has failed."""
    with writing(root) as commit:
        for day in reversed(range(max(count // PODS_A_DAY, 1))):
            batch, start = Batch(), END - (day + 1) * DAY
            for place in range(PODS_A_DAY):
                number = (day + 1) * PODS_A_DAY - 1 - place
                namespace = f"team-{number // 7 % NAMESPACES}"
                second = start + 60 + place * (DAY - 120) // PODS_A_DAY
                code = int(number % FAILING_EVERY == 0)
                add_job(batch, namespace, f"train-{number}", second, code=code)
            commit(batch, start + DAY - 1)


def cron_job(root, runs):
    """It runs every minute, and its last run has failed."""
    cron = Reference(kind="CronJob", name="report", uid=uid_of("report"))
    own, batch = {"namespace": "ml", "workload": "cronjob/report"}, Batch()
    with writing(root) as commit:
        for number in range(runs):
            name, second = f"report-{number}", END - (runs - number) * 60
            created = event(cron, second, "SuccessfulCreate", f"Created job {name}", **own)
            batch.add_records([created])
            add_job(batch, "ml", name, second, code=int(number == runs - 1), owner=cron)
            seen = f"Saw completed job: {name}, condition: Complete"
            batch.add_records([event(cron, second + 8, "SawCompletedJob", seen, **own)])
            if (second + 60) % DAY == 0:
                commit(batch, second + 59)
                batch = Batch()


def restarts(root, count):
    batch = Batch()
    add_pod(batch, "ml", "looping", END - 10 * count, code=1, runs=count)
    with writing(root) as commit:
        commit(batch)


def large_job(root, pods):
    batch = Batch()
    add_job(batch, "ml", "large", END - pods - 60, pods, code=1)
    with writing(root) as commit:
        commit(batch)


def pod_without_status(root, lines):
    origin = Origin("ml", "long", uid_of("long"), container="main", restart=0)
    with writing(root) as commit:
        for number in range(lines // 10_000):
            batch = Batch()
            for part in range(20):
                add_lines(batch, origin, END - DAY + number * 20 + part, 500)
            commit(batch)
