"""The official client against a stand-in API, whose pods are processes on this machine."""

import os
import signal
from pathlib import Path

import polars as pl
import psutil
import pytest
from support import ids, passing, wait_for

import tabsdata_lab as td
from executors.deployment import validate
from executors.functions import Gate, failure_of, held_at, one_row, wait_for_end, waiting
from executors.kubernetes_stand_in import pod_status

PACKAGE = "tabsdata_lab.executors.kubernetes"


@pytest.mark.parametrize("storage", ["s3", "az"])
def test_a_job_is_valid_holds_no_secret_and_is_cleared_away(
    on_kubernetes, api, monkeypatch, storage
):
    monkeypatch.setattr(f"{PACKAGE}.CHUNK_BYTES", 20_000)
    monkeypatch.setattr(f"{PACKAGE}.RENEW_SECONDS", 0)
    api.lost_answers = 2
    lab = on_kubernetes(
        storage, cpu="500m", memory="1Gi", node_selector="pool=runs", image_pull_secret="a"
    )
    rows = pl.select(id=pl.int_range(10_000).hash())
    lab.register(td.transformer([], "out", "make")(lambda: rows))

    lab.trigger("make")

    assert lab.read("out").collect().equals(rows)
    (job,) = api.jobs.values()
    validate(job.manifest)
    validate(job.secret)
    spec, pod = job.manifest["spec"], job.manifest["spec"]["template"]["spec"]
    assert spec["backoffLimit"] == 0 and spec["ttlSecondsAfterFinished"] > 0
    assert spec["activeDeadlineSeconds"] == 600 + 86_400
    assert pod["automountServiceAccountToken"] is False and pod["securityContext"]["runAsNonRoot"]
    assert pod["nodeSelector"] == {"pool": "runs"} and pod["imagePullSecrets"] == [{"name": "a"}]
    limits = job.container["resources"]["limits"]
    assert (limits["cpu"], limits["memory"]) == ("500m", str(1 << 30))
    assert job.ticket["secret"] not in str(job.manifest)
    assert job.ticket["urls"]["put"] not in str(job.manifest)
    assert job.secret["metadata"]["ownerReferences"][0]["uid"] == job.manifest["metadata"]["uid"]
    assert job.deleted
    assert job.processes[0].wait() == 0 and job.log() == ""


def test_a_pod_that_is_started_twice_runs_once(on_kubernetes, api):
    api.schedule = lambda job: (job.start_pod(), job.start_pod())
    lab, gate = on_kubernetes(), Gate()
    lab.register(waiting(gate))
    plan = lab.trigger("load", wait=False)
    held_at(gate)
    wait_for(lambda: any(process.poll() == 0 for process in api.last.processes))
    gate.open()

    plan.wait()
    assert len(gate.pids()) == 1 and ids(lab, "numbers") == [1, 2]


def test_lost_pods_are_failed_attempts_that_say_why(on_kubernetes, api):
    lab, gate = on_kubernetes(lease="4"), Gate()
    lab.register(waiting(gate, retries=2))
    plan = lab.trigger("load", wait=False)

    held_at(gate, 1)
    api.last.processes[0].send_signal(signal.SIGTERM)
    held_at(gate, 2)
    api.last.status = pod_status("Failed", terminated={"reason": "OOMKilled", "exitCode": 137})
    api.last.kill()
    held_at(gate, 3)
    psutil.Process(api.last.processes[0].pid).suspend()

    with pytest.raises(td.PlanFailed, match="out of touch for 4 s"):
        plan.wait()
    assert "told to stop" in plan.logs() and "ran out of memory" in plan.logs()
    assert all(job.deleted for job in api.jobs.values())


def test_a_pod_whose_coordinator_falls_silent_stops(on_kubernetes, api, monkeypatch):
    lab, gate = on_kubernetes(lease="4"), Gate()
    lab.register(waiting(gate))
    plan = lab.trigger("load", wait=False)
    run = held_at(gate)

    monkeypatch.setattr(f"{PACKAGE}.transport.ObjectTransport.write", lambda self: None)

    wait_for_end(run)
    with pytest.raises(td.PlanFailed, match=r"lost touch with its plan|fell silent"):
        plan.wait()


UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (pod_status("Pending", waiting={"reason": "InvalidImageName"}), "InvalidImageName"),
        ({"conditions": [{**UNSCHEDULABLE, "message": "Insufficient cpu"}]}, "Insufficient cpu"),
        ({"phase": "Failed", "reason": "Evicted", "message": "low on disk"}, "low on disk"),
        (pod_status("Failed", terminated={"exitCode": 1, "message": "No module"}), "1: No module"),
        (None, "no pod was made"),
    ],
)
def test_a_pod_that_does_not_start_says_why(on_kubernetes, api, status, expected):
    api.schedule = lambda job: setattr(job, "status", status)
    lab = on_kubernetes(start_timeout="1")
    lab.register(one_row())
    assert expected in failure_of(lab, "make")
    assert api.last.deleted


def test_a_plan_can_be_canceled_before_its_pod_starts(on_kubernetes, api):
    api.schedule = lambda job: None
    lab = on_kubernetes()
    lab.register(one_row())
    plan = lab.trigger("make", wait=False)
    wait_for(lambda: api.jobs and api.last.secret)

    assert plan.cancel().status == "canceled"
    wait_for(lambda: api.last.deleted)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"namespace": "other"}, "forbidden: cannot create in the namespace other. Check"),
        ({"context": "other"}, "Check the executor's options kubeconfig and context"),
        ({"kubeconfig": "absent.yaml"}, "in absent.yaml cannot be used"),
    ],
)
def test_a_refusal_of_the_cluster_says_what_to_do(on_kubernetes, options, expected):
    lab = on_kubernetes(**options)
    lab.register(one_row())
    assert expected in failure_of(lab, "make")


def test_a_local_destination_is_refused_as_it_would_be_lost(on_kubernetes):
    lab = on_kubernetes()
    lab.register(one_row())
    lab.register(passing("sub", "out", str(Path("out.csv").absolute()), "export"))
    assert "would be lost with the run's pod" in failure_of(lab, "make")
    assert not Path("out.csv").exists()


def test_a_false_result_commits_nothing(on_kubernetes):
    def miscount():
        from tabsdata_lab.worker import staging

        staging.digest_of = lambda path: "0" * 40
        return os.getpid()

    lab = on_kubernetes()
    lab.register(one_row(miscount, retries=1))
    assert "does not have the digest" in failure_of(lab, "make")
    assert lab.plan().runs["attempts"].to_list() == [1]
    assert lab.versions("out").is_empty()
