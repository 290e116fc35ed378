"""What the Kubernetes and Docker files must keep for a job to outlive its hosts."""

from pathlib import PurePosixPath

import pytest
import yaml

from tests.jobs import ROOT


@pytest.fixture
def replicas():
    job = yaml.safe_load((ROOT / "launch/kubernetes/mpijob.yaml").read_text())
    return job["spec"]["mpiReplicaSpecs"]


@pytest.mark.parametrize("role", ["Launcher", "Worker"])
def test_pods_restart_and_are_the_last_to_be_evicted(replicas, role):
    pod = replicas[role]["template"]["spec"]
    # The operator overwrites a policy that stands in the template.
    assert replicas[role]["restartPolicy"] == "OnFailure" and "restartPolicy" not in pod
    (container,) = pod["containers"]
    requests, limits = (container["resources"][x] for x in ("requests", "limits"))
    assert all(requests[x] == limits[x] for x in ("cpu", "memory"))
    assert "ephemeral-storage" in requests.keys() - limits.keys()
    assert not any("sizeLimit" in x.get("emptyDir", {}) for x in pod["volumes"])


def test_all_pods_share_the_cache(replicas):
    pods = [x["template"]["spec"] for x in replicas.values()]
    variables = replicas["Launcher"]["template"]["spec"]["containers"][0]["env"]
    (cache,) = (PurePosixPath(x["value"]) for x in variables if x["name"] == "HVDCLIP_CACHE")
    claims = set()
    for pod in pods:
        mounts = pod["containers"][0]["volumeMounts"]
        (mount,) = (x for x in mounts if cache.is_relative_to(x["mountPath"]))
        (volume,) = (x for x in pod["volumes"] if x["name"] == mount["name"])
        claims.add((mount["mountPath"], volume["persistentVolumeClaim"]["claimName"]))
    assert len(claims) == 1


@pytest.mark.parametrize("image", ["cpu", "cuda"])
def test_the_images_can_read_s3(image):
    text = (ROOT / f"docker/{image}.Dockerfile").read_text()
    assert 'ARG EXTRAS=s3\nRUN EXTRAS="$EXTRAS" ' in text
